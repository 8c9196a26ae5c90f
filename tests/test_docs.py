"""Every example in the README and the manual runs, and prints what the page shows."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

import onnx_preflight as pf
from onnx_preflight.cli import main
from support import ROOT, command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def examples(language):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, text in enumerate(blocks(page, language), 1)
    ]


def as_pattern(shown):
    """`...` stands for any lines. Figures that depend on the machine may differ."""
    lines = []
    for line in shown.splitlines():
        text = re.escape(line)
        if re.search(r" runs?$|^Measured|^ONNX Runtime  ", line):
            text = re.sub(r"\d+(\\\.\d+)?", r"[\\d.]+", text)
        lines.append(r"(?:.*\n)*" if line == "..." else text + r"\n")
    return "".join(lines)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "models", tmp_path / "models")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")


@pytest.mark.parametrize("source", examples("python"))
def test_python_example_runs(source, checkout):
    if "import torch" in source:
        pytest.importorskip("torch")
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("transcript", examples("console"))
def test_command_prints_what_is_shown(transcript, checkout):
    for step in re.split(r"^\$ ", transcript, flags=re.MULTILINE)[1:]:
        line, _, shown = step.partition("\n")
        program, *args = shlex.split(line)
        assert program == "onnx-preflight"
        done = command(*args)
        assert done.returncode in ((0, 1) if shown else (0,)), done.stderr
        assert not shown or re.fullmatch(as_pattern(shown), done.stdout), done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def undocumented(words):
    text = "".join(page.read_text() for page in PAGES)
    return [word for word in words if not re.search(rf"(?<![\w-]){word}(?![\w-])", text)]


@pytest.mark.parametrize("name", ["rewrite", "verify", "compare", "check", "plan"])
def test_every_flag_is_documented(name, capsys):
    with pytest.raises(SystemExit):
        main([name, "--help"])
    # Of `-o OUT, --output OUT`, the first spelling is enough.
    flags = re.findall(r"^  (--?[a-z][\w-]*)", capsys.readouterr().out, re.MULTILINE)
    assert undocumented(flags) == ["-h"]


def test_every_public_name_and_json_field_is_documented(checkout):
    model = "models/sentinel_overflow.onnxtxt"
    rewritten = pf.rewrite(model, "out.onnx")
    reports = [rewritten, rewritten.verification, pf.check(model), pf.plan(model, dims={"T": 9})]
    reports.append(pf.compare("out.onnx", "out.onnx"))
    fields = [field for report in reports for field in report.to_json()]
    assert undocumented(pf.__all__) == [] and undocumented(f"`{field}`" for field in fields) == []

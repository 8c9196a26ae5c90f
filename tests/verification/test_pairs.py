"""Wrong rewrites that ordinary inputs do not show. `NAME_B` is the one of `NAME`."""

import pytest

from onnx_preflight.verification import verify
from support import ROOT, needs_new_runtime

FOLDER = ROOT / "tests" / "graphs" / "pairs"
NAMES = sorted(path.stem.removesuffix("_B") for path in FOLDER.glob("*_B.onnxtxt"))
pytestmark = [needs_new_runtime("lacks some of these ops"), pytest.mark.parametrize("name", NAMES)]


def test_the_wrong_rewrite_is_caught_with_no_hints(name):
    report = verify(FOLDER / f"{name}.onnxtxt", FOLDER / f"{name}_B.onnxtxt")
    assert report.verdict == "different"
    assert not any("proven equal" in note for note in report.notes)


def test_the_original_passes_against_itself(name):
    report = verify(FOLDER / f"{name}.onnxtxt", FOLDER / f"{name}.onnxtxt")
    assert (report.verdict, report.proven) == ("identical", True)

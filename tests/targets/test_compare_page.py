"""The page of `compare` in Chromium: it draws, it sorts, it fetches nothing, and names stay text."""

import html
import json
import re
import subprocess

import numpy as np

import onnx_preflight as pf
from onnx_preflight.targets.hosts import CHROMIUM
from support import parse

NAME = "</script><img src=x onerror=\"document.title='ran'\"> & '$a'"
PROBE = """<script>
const nodes = () => [...document.querySelectorAll("#layers tbody tr")].map((row) => row.cells[1].textContent);
const after = (column) => (document.querySelectorAll("#layers th button")[column].click(), nodes());
const drawn = (where) => [...document.querySelectorAll(`${where} rect`)].filter((bar) => bar.getBoundingClientRect().height > 1).length;
addEventListener("load", () => document.body.dataset.found = JSON.stringify({
  title: document.title, verdict: document.querySelector("h1").textContent,
  ranked: nodes(), byPosition: after(3), reversed: after(3), byError: after(4), byName: after(1),
  bars: drawn("#depth"), bins: drawn("#values"), images: document.images.length,
  fetched: performance.getEntriesByType("resource").length,
  overflows: document.documentElement.scrollWidth > innerWidth,
}));
</script>"""


def model(first, second, third):
    result = parse(f"""g (float[N] x) => (float[N] y) <float p = {{{first}}}, float q = {{{second}}}, float r = {{{third}}}>
        {{ [n10] a = Mul(x, p)  b = Mul(a, q)  [n9] y = Mul(b, r) }}""")
    result.graph[1].name = result.graph.outputs[0].name = NAME
    return result


def test_the_page_works_in_a_browser(tmp_path):
    page = tmp_path / "page.html"
    feed = {"x": np.linspace(-1, 1, 100, dtype="float32")}
    pf.compare(model(1, 1, 1), model(1.09, 200, 1.1), inputs=feed, html=page)
    page.write_text(page.read_text() + PROBE)
    *flags, address = CHROMIUM.arguments(f"{tmp_path.as_uri()}/", tmp_path, tmp_path)
    argv = [CHROMIUM.find(), *flags, "--dump-dom", address]
    dom = subprocess.run(argv, capture_output=True, text=True, timeout=120, check=True).stdout
    found = json.loads(html.unescape(re.search(r'data-found="([^"]*)"', dom)[1]))
    assert found.pop("bins") > 20
    assert found == {
        "title": "B against A",
        "verdict": "B fails on 1 sample",
        "ranked": [NAME, "n9", "n10"],
        "byPosition": ["n10", NAME, "n9"],
        "reversed": ["n9", NAME, "n10"],
        "byError": ["n10", "n9", NAME],
        "byName": [NAME, "n9", "n10"],
        "bars": 3,
        "images": 0,
        "fetched": 0,
        "overflows": False,
    }

"""Rewrites that ordinary inputs and one tolerance misjudge. `NAME_B` is the rewrite of `NAME`."""

import pytest

from onnx_preflight.verification import verify
from support import ROOT, needs_new_runtime

pytestmark = needs_new_runtime("lacks some of these ops")


def each_pair(folder):
    rewrites = sorted((ROOT / "tests" / "graphs" / folder).glob("*_B.onnxtxt"))
    pairs = [(b.with_stem(b.stem.removesuffix("_B")), b) for b in rewrites]
    return pytest.mark.parametrize(("a", "b"), pairs, ids=[a.stem for a, _ in pairs])


@each_pair("pairs")
def test_the_wrong_rewrite_is_caught_with_no_hints(a, b):
    report = verify(a, b)
    assert report.verdict == "different"
    assert not verify(a, b, prove_only=True).proven


@each_pair("pairs")
def test_the_original_passes_against_itself(a, b):
    report = verify(a, a)
    assert (report.verdict, report.proven) == ("identical", True)


@each_pair("right")
def test_a_rewrite_that_only_rounds_differently_passes(a, b):
    assert verify(a, b).verdict == "close"

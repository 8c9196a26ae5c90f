"""The corpus in each runtime: we break nothing, and `check` foretells what stays broken."""

import itertools

import pytest

import onnx_preflight as pf
from onnx_preflight.targets import TARGETS
from support import CASES, ROOT, load_case, make_feed, parse, session, static_check

PORTABLE = sorted((ROOT / "tests" / "graphs" / "portable").glob("*.onnxtxt"))


def ordinary(model, feeds):
    """The feeds on which no input or output is empty: few runtimes have empty tensors."""
    reference = session(model)
    return [f for f in feeds if all(x.size for x in (*f.values(), *reference.run(None, f)))]


def rewritten_for(target, model):
    return pf.pipeline(target=target)(model.clone()).model


@pytest.mark.parametrize("path", PORTABLE, ids=lambda path: path.stem)
@pytest.mark.parametrize("target", TARGETS)
def test_a_portable_graph_is_right(target, path, fault_in):
    model, feeds = load_case(path)
    after = rewritten_for(target, model)
    is_foretold = any(
        finding.kind == "target" for finding in static_check(after, target=target).findings
    )
    assert is_foretold == ((target, path.stem) == ("mnn", "conv_default_attrs"))
    assert bool(fault_in(target, after, feeds, likely_right=True)) == is_foretold


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
@pytest.mark.parametrize("target", TARGETS)
def test_a_case_is_right_or_foretold(target, path, fault_in):
    model, feeds = load_case(path)
    feeds, after = ordinary(model, feeds), rewritten_for(target, model)
    if found := fault_in(target, after, feeds, likely_right=True):
        assert fault_in(target, model, feeds), f"only the original is right; ours {found}"
        report = static_check(after, target=target)
        assert report.findings or report.warnings, found


@pytest.mark.parametrize("empty", ["ConstantOfShape(shape)", "Identity(nothing)"])
def test_a_branch_that_gives_an_empty_tensor_still_runs_in_openvino(empty, fault_in):
    model = parse(f"""g (float[N,4] x, bool c) => (float[?,4] y)
        <int64[2] shape = {{0, 4}}, float[0,4] nothing = {{}}> {{ y = If(c) <
        then_branch = p () => (float[0,4] u) {{ u = {empty} }},
        else_branch = q () => (float[N,4] v) {{ v = Neg(x) }}> }}""")
    feeds = [make_feed(model, {"x": [2, 4], "c": {"v": flag}}) for flag in (True, False)]
    assert fault_in("openvino", model, feeds) is None
    assert fault_in("openvino", rewritten_for(None, model), feeds) is None


@pytest.mark.parametrize(("dim", "step"), list(itertools.product(["N", 8], [1, 2, 3, -1, -2])))
@pytest.mark.parametrize("target", TARGETS)
def test_open_slices(target, dim, step, fault_in):
    """`x[:, start::step]`, for several starts in one model."""
    starts, end = [0, 1, 3, -1, -3], "MAX" if step > 0 else "MIN"
    constants = ", ".join(f"int64[1] s{i} = {{{start}}}" for i, start in enumerate(starts))
    slices = " ".join(
        f"t{i} = Slice(x, s{i}, e, a, k)  y{i} = Neg(t{i})" for i in range(len(starts))
    )
    outputs = ", ".join(f"float[2,?] y{i}" for i in range(len(starts)))
    model = parse(f"""g (float[2,{dim}] x) => ({outputs})
        <{constants}, int64[1] e = {{{end}}}, int64[1] a = {{1}}, int64[1] k = {{{step}}}> {{ {slices} }}""")
    feeds = [make_feed(model, {"x": [2, size]}) for size in ([4, 5, 8] if dim == "N" else [dim])]
    assert fault_in(target, rewritten_for(target, model), feeds, likely_right=True) is None

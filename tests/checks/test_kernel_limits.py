"""Limits that a kernel sets although the shape of its result does not show them."""

import numpy as np
import pytest

from rule_support import QUIET, REFUSALS
from support import needs_new_runtime, parse, session, static_check

HEAD = """g (float[1,T] x) => (y) <int64 zero = {0}, int64 three = {3}, int64 eight = {8},
    int64[1] axis = {0}, int64[1] one = {1}, int64[1] nine = {9}, int64[4] crop = {0, -4, 0, 2}>
    { n = Shape<start=1>(x) t = Squeeze(n, axis)"""
CASES = {
    'y = Pad<mode="edge">(x, crop)': "at least 5",
    'y = Pad<mode="reflect">(x, crop)': "at least 7",
    "k = Div(t, eight) y = Range(zero, t, k)": "at least 8",
    "k = Div(t, eight) y = Div(t, k)": "at least 8",
    "k = Div(t, eight) y = Mod(t, k)": "at least 8",
    "k = Sub(nine, n) y = Tile(n, k)": "1..9",
    "s = SplitToSequence<axis=1>(x, three) y = SequenceAt(s, three)": "at least 10",
    "y = ReverseSequence<batch_axis=0, time_axis=1>(x, nine)": "at least 9",
    "y, b, c, d, e = Split<axis=1, num_outputs=5>(x)": "at least 12",
}


@pytest.mark.parametrize(("nodes", "limit"), CASES.items())
@needs_new_runtime("has other limits")
def test_it_runs_at_the_limit_and_fails_just_past_it(nodes, limit):
    model = parse(f"{HEAD} {nodes} }}")
    assert static_check(model).contract == [f"T: {limit}"]
    last = int(limit.replace("..", " ").split()[-1])
    past = last + 1 if ".." in limit else last - 1
    runner = session(model)
    runner.run(None, {"x": np.ones((1, last), np.float32)})
    with pytest.raises(REFUSALS):
        runner.run(None, {"x": np.ones((1, past), np.float32)}, QUIET)


def test_a_reshape_to_a_square_leaves_the_sizes_undecided():
    model = parse(f"""{HEAD} f = Cast<to=1>(n) r = Sqrt(f) side = Cast<to=7>(r)
        square = Concat<axis=0>(one, side, side) y = Reshape(x, square) }}""")
    report = static_check(model, dims=["T=4..9"])
    assert not report.sizes_decided
    assert [each.kind for each in report.warnings] == ["undecided-range"]


@pytest.mark.parametrize("keepdims", [0, 1])
def test_the_best_of_no_matches_is_a_warning(keepdims):
    model = parse(f"""g (float[1,T] x, bool[T] keep) => (y)
        {{ left = Compress<axis=1>(x, keep) y = ArgMax<axis=1, keepdims={keepdims}>(left) }}""")
    assert "data-dependent" in [each.kind for each in static_check(model).warnings]
    feed = {"x": np.ones((1, 3), np.float32), "keep": np.zeros(3, bool)}
    with pytest.raises(REFUSALS):
        session(model).run(None, feed, QUIET)


def test_a_square_of_a_constant_side_leaves_them_decided():
    model = parse(f"""{HEAD} f = Cast<to=1>(nine) r = Sqrt(f) side = Cast<to=7>(r)
        square = Concat<axis=0>(n, side, side) column = Transpose(x) rows = Expand(column, nine)
        y = Reshape(rows, square) }}""")
    assert static_check(model, dims=["T=4..9"]).sizes_decided

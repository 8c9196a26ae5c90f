"""Random graphs: no rewrite changes a bit, and no stated shape is wrong.

Variants have pins, dim names that unrelated axes share, false annotations, and float16 math.
PREFLIGHT_SCALE=100 runs a hundred times as many.
"""

import os
import random

import onnx_ir as ir
import pytest

import onnx_preflight as pf
from common import same_bits
from onnx_preflight.dims import dim_names
from onnx_preflight.verification.runs.float16 import round_every_op
from random_graphs import random_graph
from shape_truth import all_values, tracing_session, wrong_annotations, wrong_claims
from support import make_feed, rewritten, run, session

BATCH = 25
SCALE = int(os.environ.get("PREFLIGHT_SCALE", "1"))
PASSES = [
    pf.ReplaceSliceSentinelsPass,
    pf.GuardedFoldConstantsPass,
    pf.SimplifyShapesPass,
    pf.RepairShapesPass,
]


def working_feeds(model, seed, sizes=(0, 1, 1, 2, 3, 3, 4, 7)):
    rng = random.Random(seed)
    try:
        original = session(model)
    except Exception:  # the generator does not track sizes, so some graphs are invalid
        return []
    feeds = []
    for _ in range(10):
        a, b, c = (rng.choice(sizes) for _ in range(3))
        literals = {"k": {"v": [rng.randint(-2, 4)]}, "flag": {"v": rng.random() < 0.5}}
        feed = make_feed(model, {"x": [a, b], "z": [c], "w": [a, 3], **literals})
        try:
            original.run(None, feed)
        except Exception:
            continue
        feeds.append(feed)
    return feeds


def check_graph(seed):
    """Returns whether the graph ran at all."""
    text = random_graph(seed)
    model = ir.from_onnx_text(text)
    feeds = working_feeds(model, seed)
    if not feeds:
        return False
    analysis, traced = pf.analyze(model), tracing_session(ir.to_proto(model))
    for feed in feeds:
        assert not wrong_claims(model, analysis, feed, all_values(traced, feed))

    rewritten(PASSES[seed % len(PASSES)](), text, feeds=feeds)
    after = rewritten(pf.pipeline(), text, feeds=feeds)
    traced = tracing_session(ir.to_proto(after))
    for feed in feeds:
        assert not wrong_annotations(after, feed, all_values(traced, feed))
    return True


def check_pins(seed):
    text = random_graph(seed)
    feeds = working_feeds(ir.from_onnx_text(text), seed)
    for feed in feeds[:2]:
        sizes = dict(zip("ABC", (*feed["x"].shape, *feed["z"].shape)))
        pins = dict(random.Random(seed).sample(sorted(sizes.items()), 1 + seed % 3))
        after = rewritten(pf.pipeline(dims=pins), text, feeds=[feed])
        assert not set(pins) & set(dim_names(after))
    return bool(feeds)


def check_shared_names(seed):
    """A name is believed where the graph ties its axes, so only sizes above 1 may differ."""
    text = random_graph(seed, names=["AAA", "AAB", "ABA", "ABB"][seed % 4])
    feeds = working_feeds(ir.from_onnx_text(text), seed, sizes=[2, 3, 4, 7])
    if feeds:
        rewritten(pf.pipeline(), text, feeds=feeds)
    return bool(feeds)


def check_false_annotations(seed):
    rng, model = random.Random(seed), ir.from_onnx_text(random_graph(seed))
    feeds, analysis, honest = working_feeds(model, seed), pf.analyze(model), ir.to_proto(model)
    for value in (value for node in model.graph for value in node.outputs):
        fact = analysis[value]
        if fact.dims and not value.is_graph_output() and rng.random() < 0.3:
            # Numbers that inference knows stay true, or the runtime would refuse the model.
            dims = [dim if isinstance(dim, int) else rng.choice("ABCZ") for dim in fact.dims]
            value.type, value.shape = ir.TensorType(fact.dtype), ir.Shape(dims)
    if not feeds:
        return False
    feeds = [feed for feed in feeds if agree(honest, model, feed)]
    if feeds:
        rewritten(pf.pipeline(), model, feeds=feeds)
    return bool(feeds)


def agree(first, second, feed):
    try:
        return same_bits(run(first, feed), run(second, feed))
    except Exception:
        return False


def check_true_float16(seed):
    """The runtime places its roundings by the graph's form, so both round after every op."""
    text = random_graph(seed, real="float16")
    before, after = ir.from_onnx_text(text), ir.from_onnx_text(text)
    feeds = working_feeds(before, seed)
    if not feeds:
        return False
    pf.pipeline()(after)
    round_every_op(before)
    round_every_op(after)
    original, changed = session(before), session(after)
    for feed in feeds:
        assert same_bits(original.run(None, feed), changed.run(None, feed))
    return True


def check_batch(check, batch):
    ran = 0
    for seed in range(batch * BATCH, (batch + 1) * BATCH):
        try:
            ran += check(seed)
        except Exception as error:
            raise AssertionError(f"{check.__name__} fails at seed {seed}") from error
    assert ran >= BATCH // 2


@pytest.mark.parametrize("batch", range(4 * SCALE))
def test_random_graphs(batch):
    check_batch(check_graph, batch)


@pytest.mark.parametrize("batch", range(2 * SCALE))
@pytest.mark.parametrize(
    "check", [check_pins, check_shared_names, check_false_annotations, check_true_float16]
)
def test_random_variants(check, batch):
    check_batch(check, batch)

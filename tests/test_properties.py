"""Random graphs: no rewrite changes a bit, and no stated shape is wrong.

PREFLIGHT_SCALE=100 runs a hundred times as many.
"""

import os
import random

import onnx_ir as ir
import pytest

import onnx_preflight as pf
from random_graphs import random_graph
from shape_truth import all_values, tracing_session, wrong_annotations, wrong_claims
from support import make_feed, rewritten, session

BATCH = 25
BATCHES = 4 * int(os.environ.get("PREFLIGHT_SCALE", "1"))
PASSES = [
    pf.ReplaceSliceSentinelsPass,
    pf.GuardedFoldConstantsPass,
    pf.SimplifyShapesPass,
    pf.RepairShapesPass,
]


def working_feeds(model, seed):
    rng = random.Random(seed)
    try:
        original = session(model)
    except Exception:  # the generator does not track sizes, so some graphs are invalid
        return []
    feeds = []
    for _ in range(10):
        a, b, c = (rng.choice([0, 1, 1, 2, 3, 3, 4, 7]) for _ in range(3))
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


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_graphs(batch):
    ran = 0
    for seed in range(batch * BATCH, (batch + 1) * BATCH):
        try:
            ran += check_graph(seed)
        except Exception as error:
            raise AssertionError(f"seed {seed}:\n{random_graph(seed)}") from error
    assert ran >= BATCH // 2

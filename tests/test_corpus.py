"""Every graph of the corpus keeps its bits, through each pass alone and through all."""

import onnx
import onnx_ir as ir
import pytest

import onnx_preflight as pf
from support import CASES, load_case, rewritten

REWRITES = [
    pf.pipeline,
    pf.ReplaceSliceSentinelsPass,
    pf.RepairShapesPass,
    pf.GuardedFoldConstantsPass,
    pf.SimplifyShapesPass,
    pf.PrecastWeightsPass,
    pf.SimplifyGraphPass,
]


@pytest.mark.parametrize("make", REWRITES, ids=lambda make: make.__name__)
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case_is_bit_identical(path, make):
    model, feeds = load_case(path)
    onnx.checker.check_model(ir.to_proto(rewritten(make(), model, feeds=feeds)))

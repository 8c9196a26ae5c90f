import pickle

import numpy as np
import onnx_ir as ir
import pytest
from onnx_ir.passes import PassManager
from onnx_ir.passes.common import IdentityEliminationPass, InlinePass, RemoveUnusedNodesPass

from onnx_preflight import InputError, pipeline
from onnx_preflight.rewrites.specializing.pin_dims import PinDimsPass
from onnx_preflight.verification import Probe, VerificationError, Verified, blame, verify
from support import op_types, parse


def example():
    model = parse("""g (float[N] x) => (float[N] y) <float[1] w = {0}>
    { i = Identity(x) [act] r = Relu(i) y = Mul(r, w) }""")
    model.graph.initializers["w"].const_value = ir.tensor(np.array([2], "f"), name="w")
    return model


class Edit(ir.passes.InPlacePass):
    """Makes an edit, and claims that it did not."""

    def __init__(self, edit):
        self.edit = edit

    def call(self, model):
        self.edit(model)
        return ir.passes.PassResult(model, modified=False)


def swap_op(model):
    model.graph.node("act").op_type = "Abs"


def write_into_weight(model):
    model.graph.initializers["w"].const_value.numpy()[...] = 3


def retype_input(model):
    model.graph.inputs[0].dtype = ir.DataType.DOUBLE


def leave_dangling_value(model):
    model.graph.remove(model.graph.node("act"))


def test_a_right_pass_runs_in_place():
    model, verified = example(), Verified(IdentityEliminationPass())
    result = PassManager([verified])(model)
    assert result.modified and result.model is model and op_types(model) == ["Relu", "Mul"]
    assert verified.report.verdict == "identical"


@pytest.mark.parametrize("edit", [swap_op, write_into_weight, retype_input, leave_dangling_value])
def test_the_pass_at_fault_is_named_and_the_original_is_kept(edit):
    model = example()
    inner = PassManager([Edit(edit), RemoveUnusedNodesPass()], steps=2)
    with pytest.raises(VerificationError, match="Edit changed the results") as raised:
        Verified(PassManager([IdentityEliminationPass(), inner]))(model)
    assert raised.value.exit_status == 1
    assert raised.value.report.to_json()["first_difference"]["pass"] == "Edit"
    assert ir.to_proto(model) == ir.to_proto(example())


def in_our_manager(step):
    manager = pipeline()
    manager.passes = (*manager.passes, step)
    return manager


NESTINGS = [lambda step: step, in_our_manager, lambda step: Verified(PassManager([step]))]


@pytest.mark.parametrize("nest", NESTINGS)
def test_errors_are_ours_and_pass_errors_too(nest):
    with pytest.raises(VerificationError) as raised:
        nest(Verified(Edit(swap_op)))(example())
    assert isinstance(raised.value, ir.passes.PassError) and raised.value.rewrite_report is None
    for step in (Verified(PinDimsPass({"M": 1})), Verified(RemoveUnusedNodesPass(), seed=-1)):
        with pytest.raises(InputError) as raised:
            nest(step)(example())
        assert isinstance(raised.value, ir.passes.PassError)


def test_a_misspelt_keyword_fails_at_once():
    for call in (Verified, Probe):
        with pytest.raises(TypeError, match="sead"):
            call(None, sead=1)


WITH_FUNCTION = """<ir_version: 10, opset_import: ["" : 18, "local" : 1]>
g (float[N] x, float[1] w) => (float[N] y, float[N] x) <float[1] w = {2}>
{ [call] r = local.f(x) [scale] y = Mul(r, w) }
<domain: "local", opset_import: ["" : 18]> f (p) => (q) { [act] q = Relu(p) }"""


def edit_function(model):
    (function,) = model.functions.values()
    function[0].op_type = "Abs"


def replace_everything(model):
    edit_function(model)
    InlinePass()(model)
    model.graph.name = "other"
    model.graph = model.graph.clone()


@pytest.mark.parametrize("edit", [edit_function, replace_everything])
def test_the_graph_and_functions_that_the_caller_holds_are_restored(edit):
    model = ir.from_onnx_text(WITH_FUNCTION)
    graph, (function,) = model.graph, model.functions.values()
    body, before = function.graph, ir.to_proto(model)
    with pytest.raises(VerificationError):
        Verified(Edit(edit))(model)
    assert model.graph is graph and model.functions["local", "f", ""] is function
    assert function.graph is body and ir.to_proto(model) == before
    assert all(each.graph is graph for each in (*graph, *graph.inputs, *graph.outputs))
    assert verify(before, model).verdict == "identical"


def test_a_functional_pass():
    model = example()
    with pytest.raises(VerificationError, match="node act") as raised:
        Verified(ir.passes.functionalize(Edit(swap_op)))(model)
    assert pickle.loads(pickle.dumps(raised.value)).report.first_difference.value == "r"
    assert ir.to_proto(model) == ir.to_proto(example())


def test_a_pass_that_raises_leaves_the_original_too():
    model = example()
    with pytest.raises(ZeroDivisionError):
        Verified(Edit(lambda m: (swap_op(m), 1 / 0)))(model)
    assert ir.to_proto(model) == ir.to_proto(example())


def test_dims_that_a_pass_was_asked_to_pin_are_no_difference():
    verified = Verified(PinDimsPass({"N": 6}), exact=True)
    verified(example())
    assert verified.report.sizes == [{"N": 6}]


def test_could_not_run_is_no_pass():
    model = parse("g (float[N] x) => (float[N] y) { y = lab.Nope(x) }")
    with pytest.raises(VerificationError, match="could not verify") as raised:
        Verified(RemoveUnusedNodesPass())(model)
    assert raised.value.exit_status == 3


def test_blame_names_no_innocent_pass():
    broken = Edit(swap_op)(example()).model
    report = verify(example(), broken)
    assert blame(example(), [IdentityEliminationPass()], report) is None
    assert blame(example(), [IdentityEliminationPass(), Edit(swap_op)], report) == "Edit"

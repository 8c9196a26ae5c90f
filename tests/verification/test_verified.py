import pickle

import numpy as np
import onnx_ir as ir
import pytest
from onnx_ir.passes import PassManager
from onnx_ir.passes.common import IdentityEliminationPass, RemoveUnusedNodesPass

from onnx_preflight.errors import unwrapped
from onnx_preflight.rewrites.pin_dims import PinDimsPass
from onnx_preflight.verification import VerificationError, Verified, blame, verify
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


def test_a_functional_pass_inside_a_manager():
    model = example()
    manager = PassManager([Verified(ir.passes.functionalize(Edit(swap_op)))])
    with pytest.raises(VerificationError, match="node act") as raised, unwrapped():
        manager(model)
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

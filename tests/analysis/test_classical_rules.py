"""The rules for `ai.onnx.ml` against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnx_preflight as pf

LEAF = """nodes_falsenodeids=[0], nodes_truenodeids=[0], nodes_featureids=[0], nodes_modes=["LEAF"],
    nodes_nodeids=[0], nodes_treeids=[0], nodes_values=[0.0],
    KIND_ids=[0], KIND_nodeids=[0], KIND_treeids=[0], KIND_weights=[1.0]"""
TREE = LEAF.replace("KIND", "class")


def floats(count):
    return str([0.5] * count)


def svm(classes, *, odds):
    pairs = classes * (classes - 1) // 2
    return f"""y, z = ai.onnx.ml.SVMClassifier<classlabels_ints={[*range(classes)]}, kernel_type="RBF",
        kernel_params=[1.0, 0.0, 3.0], vectors_per_class={[1] * classes}, rho={floats(pairs)},
        support_vectors={floats(2 * classes)}, coefficients={floats(classes * (classes - 1))}
        {f", prob_a={floats(pairs)}, prob_b={floats(pairs)}" if odds else ""}>(x)"""


NODES = [
    "y = ai.onnx.ml.Scaler<offset=[0.0], scale=[2.0]>(x)",
    'y = ai.onnx.ml.Normalizer<norm="L1">(x)',
    "y = ai.onnx.ml.Imputer<imputed_value_floats=[0.0], replaced_value_float=1.0>(x)",
    f"y = ai.onnx.ml.LinearRegressor<targets=3, coefficients={floats(6)}>(x)",
    f"y = ai.onnx.ml.SVMRegressor<coefficients={floats(2)}, rho=[0.0], kernel_params={floats(3)}>(x)",
    f"y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=3, {LEAF.replace('KIND', 'target')}>(x)",
    f"y, z = ai.onnx.ml.TreeEnsembleClassifier<classlabels_int64s=[0, 1], {TREE}>(x)",
    f'y, z = ai.onnx.ml.TreeEnsembleClassifier<classlabels_strings=["a", "b", "c"], {TREE}>(x)',
    *(svm(classes, odds=odds) for classes in (2, 4) for odds in (False, True)),
]


@pytest.mark.parametrize("node", NODES, ids=range(len(NODES)))
def test_shapes_and_types(node):
    names = node.partition(" =")[0]
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17, "ai.onnx.ml": 1]> g (float[N,2] x) => ({names}) {{ {node} }}'
    )
    facts, session = pf.analyze(model), ort.InferenceSession(model.SerializeToString())
    for rows in (1, 5):
        results = session.run(None, {"x": np.ones((rows, 2), np.float32)})
        for name, result in zip(names.split(", "), results):
            assert facts.shapes_at({"x": (rows, 2)})[name] == result.shape
            assert facts[name].dtype.numpy() == result.dtype

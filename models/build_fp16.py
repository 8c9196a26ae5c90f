"""Store any model's fp32 weights as fp16, each behind a Cast, as size-conscious exports do.

python models/build_fp16.py model.onnx build/model_fp16.onnx
"""

import argparse

import numpy as np
import onnx_ir as ir

from onnx_preflight.graph import all_graphs, is_op, stored_tensor
from onnx_preflight.storage import load, save


def build(source, path, *, min_elements=16):
    """Write the converted model as one file. Smaller tensors, often scales and epsilons, stay."""
    model = load(source)
    for graph in list(all_graphs(model)):
        constants = [node.outputs[0] for node in graph if is_op(node, "Constant")]
        for value in [*graph.initializers.values(), *constants]:
            tensor = stored_tensor(value, model)
            if tensor is None or tensor.dtype != ir.DataType.FLOAT or value.is_graph_output():
                continue
            if tensor.size >= min_elements and np.abs(tensor.numpy()).max() <= 65504:
                _narrow(graph, value, tensor)
    return save(model, path, single_file=True)[0]


def _narrow(graph, value, tensor):
    half = ir.LazyTensor(
        lambda: ir.tensor(tensor.numpy().astype(np.float16)), ir.DataType.FLOAT16, tensor.shape
    )
    wide = ir.val(f"{value.name}_wide", ir.DataType.FLOAT, tensor.shape)
    value.replace_all_uses_with(wide)
    value.dtype = ir.DataType.FLOAT16
    cast = ir.node("Cast", [value], {"to": 1}, outputs=[wide], name=f"{value.name}_cast")
    if value.is_initializer():
        value.const_value = half
        graph[0].prepend(cast)
    else:
        value.producer().attributes["value"] = ir.AttrTensor("value", half)
        value.producer().append(cast)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("path")
    print(build(**vars(parser.parse_args())))

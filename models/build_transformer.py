"""Build a transformer encoder whose random fp16 weights each sit behind a Cast.

The defaults give 85M parameters (162 MiB):

    python models/build_transformer.py build/transformer.onnx
"""

import argparse
import itertools
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnx_preflight.storage import save

HEAD = 64


def build(path, *, layers=12, width=768, dims=("batch", "sequence"), external=False, seed=0):
    """Write the model, from `x` to `y` of shape [*dims, width]. Weights are made one at a time."""
    tape, numbers = ir.tape.Tape(), itertools.count()

    def op(op_type, *inputs, **attributes):
        name = f"{op_type.lower()}_{next(numbers)}"
        return tape.op(op_type, inputs, attributes, name=name, output=ir.Value(name=f"{name}_out"))

    def constant(values, dtype=np.int64):
        return tape.initializer(ir.tensor(np.array(values, dtype)), f"const_{next(numbers)}")

    def weight(name, *shape, mean=0.0):
        key = (seed, next(numbers))

        def make():
            noise = np.random.default_rng(key).random(shape, np.float32) - 0.5
            return ir.tensor((mean + noise * 2 * shape[0] ** -0.5).astype(np.float16))

        tensor = ir.LazyTensor(make, ir.DataType.FLOAT16, ir.Shape(shape))
        return op("Cast", tape.initializer(tensor, name), to=ir.DataType.FLOAT.value)

    def linear(name, x, rows, columns):
        product = op("MatMul", x, weight(f"{name}.weight", rows, columns))
        return op("Add", product, weight(f"{name}.bias", columns))

    def norm(name, x):
        scale, bias = weight(f"{name}.scale", width, mean=1.0), weight(f"{name}.bias", width)
        return op("LayerNormalization", x, scale, bias)

    def heads(name, x, perm):
        return op("Transpose", op("Reshape", linear(name, x, width, width), split), perm=perm)

    split, merge = constant([0, 0, width // HEAD, HEAD]), constant([0, 0, width])
    x = source = ir.val("x", ir.DataType.FLOAT, [*dims, width])
    for layer in (f"layers.{index}" for index in range(layers)):
        h = norm(f"{layer}.norm1", x)
        q, k = heads(f"{layer}.q", h, [0, 2, 1, 3]), heads(f"{layer}.k", h, [0, 2, 3, 1])
        scores = op("Softmax", op("Mul", op("MatMul", q, k), constant(HEAD**-0.5, np.float32)))
        mixed = op("MatMul", scores, heads(f"{layer}.v", h, [0, 2, 1, 3]))
        h = op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), merge)
        x = op("Add", x, linear(f"{layer}.out", h, width, width))
        h = op("Relu", linear(f"{layer}.up", norm(f"{layer}.norm2", x), width, 4 * width))
        x = op("Add", x, linear(f"{layer}.down", h, 4 * width, width))
    x.name, x.type, x.shape = "y", source.type, source.shape

    graph = ir.Graph(
        [source],
        [x],
        nodes=tape.nodes,
        initializers=tape.initializers,
        opset_imports={"": 18},
        name="transformer",
    )
    model, path = ir.Model(graph, ir_version=10), Path(path)
    if external:
        path.parent.mkdir(parents=True, exist_ok=True)
        ir.save(model, path, external_data=f"{path.name}.data")
    else:
        save(model, path, single_file=True)
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--width", type=int, default=768, help=f"a multiple of {HEAD}")
    parser.add_argument("--external", action="store_true", help="put the weights in a data file")
    print(build(**vars(parser.parse_args())))

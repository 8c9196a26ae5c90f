"""Small models with real weights, and what a saved model has on disk."""

import numpy as np
import onnx
from onnx import numpy_helper

from support import run


def halves(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float16)


def proto(text, opset=18, ir_version=10, **weights):
    """A ModelProto from text without a header, with arrays as its initializers."""
    model = onnx.parser.parse_model(
        f'<ir_version: {ir_version}, opset_import: ["": {opset}, "lab": 1]>\n{text}'
    )
    model.graph.initializer.extend(numpy_helper.from_array(a, name) for name, a in weights.items())
    return model


def linear(width=64, seed=0):
    """MatMul by an fp16 weight behind a Cast. From width 513 on, the cast weight passes 1 MiB."""
    text = f"""g (float[N,{width}] x) => (float[N,{width}] y)
        {{ [widen] wf = Cast<to=1>(w) [matmul] y = MatMul(x, wf) }}"""
    return proto(text, w=halves(width, width, seed=seed))


def write(model, path, data=None):
    """Save with onnx itself, with every tensor in the data file `data` if that is given."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if data is None:
        path.write_bytes(model.SerializeToString())
    else:
        copy = onnx.ModelProto.FromString(model.SerializeToString())
        onnx.save(copy, path, save_as_external_data=True, location=data, size_threshold=0)
    return path


def result(model, width=64):
    """The bytes that a `linear` model gives for one fixed input."""
    return run(model, {"x": halves(3, width, seed=99).astype(np.float32)})[0].tobytes()


def external(path):
    """The external-data entries of each external initializer."""
    tensors = onnx.load(path, format="protobuf", load_external_data=False).graph.initializer
    return {t.name: {e.key: e.value for e in t.external_data} for t in tensors if t.external_data}


def files(folder):
    """Every file under a folder with its content, and every folder with None."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }

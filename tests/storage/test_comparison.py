"""Equal and transposed tensors are found by their bits, in files and in memory."""

import numpy as np
import onnx_ir as ir
import pytest

from onnx_preflight.storage import equal_tensors, is_transpose_of


@pytest.fixture(params=["memory", "file"])
def tensor(request, tmp_path):
    def make(array):
        array = np.ascontiguousarray(array)
        if request.param == "memory":
            return ir.Tensor(array)
        name = f"{len(list(tmp_path.iterdir()))}.bin"
        array.tofile(tmp_path / name)
        dtype, shape = ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape)
        return ir.ExternalTensor(
            name, 0, array.nbytes, dtype, shape=shape, name=name, base_dir=tmp_path
        )

    return make


@pytest.mark.parametrize("size", [4, 1000])
def test_equal_means_type_shape_and_every_bit(tensor, size):
    zeros = np.zeros(size, np.float32)
    signed = zeros.copy()
    signed[size // 2] = -0.0
    arrays = [zeros, signed, zeros.view(np.int32), zeros.reshape(2, -1), zeros, signed]
    assert equal_tensors(dict(enumerate(map(tensor, arrays)))) == [[0, 4], [1, 5]]


@pytest.mark.parametrize("dims", [(3, 5), (64, 64), (70_001, 67)])
def test_a_transpose_is_told_from_a_near_one(tensor, dims):
    table = np.random.default_rng(0).random(dims, np.float32)
    near = table.T.copy()
    near[-2, -2] += 1
    assert is_transpose_of(tensor(table), tensor(table.T))
    assert not is_transpose_of(tensor(table), tensor(near))
    assert not is_transpose_of(tensor(table), tensor(table.reshape(dims[::-1])))


def test_a_tensor_without_its_file_equals_none(tmp_path):
    shape = ir.Shape([10, 10])
    gone = ir.ExternalTensor(
        "x", 0, 400, ir.DataType.FLOAT, shape=shape, name="w", base_dir=tmp_path
    )
    assert equal_tensors({"a": gone, "b": gone}) == []
    assert not is_transpose_of(gone, gone)

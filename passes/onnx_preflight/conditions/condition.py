"""A condition, and the values that it gives to inputs."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnx_preflight.conditions.outputs import split_outputs
from onnx_preflight.dims import input_axes, record_set_sizes
from onnx_preflight.errors import InputError
from onnx_preflight.graph import callable_inputs

# ["sr=16000", "scales=[0.6, 1, 0.8]"], or {"sr": 16000, "use_cache_branch": True}.
InputValues = Mapping[str, object] | Iterable[str] | None

_KEY = "onnx_preflight.condition"  # in `model.meta`, which is not saved
_LIST_OF_TEXTS = re.compile(r"""\[[\s\[]*['"\]]""")  # unlike a token such as [CLS]
_WORDS = {"true": "True", "false": "False", "inf": "1e999"}
_SHOWN_ELEMENTS = 8
_MAX_FILLED_BYTES = 2**30


@dataclass(frozen=True, eq=False)
class Condition:
    """The use of a model to which a specialized one is restricted.

    Attributes:
        values: For some inputs, the one value that each has. `input_value` gives it its type.
        freeze_defaults: Whether no caller overrides an initializer.
        outputs: The only outputs that are read, in order, as `--outputs` gives them. None for all.
    """

    values: Mapping[str, object] = field(default_factory=dict)
    freeze_defaults: bool = False
    outputs: tuple[str, ...] | None = None

    @classmethod
    def parse(
        cls,
        values: InputValues = None,
        freeze_defaults: bool = False,
        outputs: Iterable[str] | None = None,
    ) -> Condition:
        """From the keywords `set`, `freeze_defaults` and `outputs`."""
        names = split_outputs(outputs) if isinstance(outputs, str) else outputs
        chosen = None if names is None else tuple(dict.fromkeys(names))
        if chosen == ():
            raise InputError("--outputs names no output; give at least one")
        return cls(_by_name(values), freeze_defaults, chosen)

    @classmethod
    def of(cls, model: ir.Model) -> Condition:
        """What passes have specialized this model to since it was loaded."""
        recorded: Condition = model.meta.get(_KEY, cls())
        return recorded

    def record(self, model: ir.Model) -> None:
        """Add this to what `of` gives."""
        model.meta[_KEY] = Condition.of(model) | self

    def __or__(self, later: Condition) -> Condition:
        return Condition(
            {**self.values, **later.values},
            self.freeze_defaults or later.freeze_defaults,
            later.outputs or self.outputs,
        )

    def __bool__(self) -> bool:
        return bool(self.values or self.freeze_defaults or self.outputs)

    def __str__(self) -> str:
        parts = [f"{name}={show_value(value)}" for name, value in self.values.items()]
        if self.freeze_defaults:
            parts.append("no default overridden")
        if self.outputs:
            parts.append(f"only the outputs {', '.join(self.outputs)}")
        return "; ".join(parts)


def _by_name(values: InputValues) -> dict[str, object]:
    if isinstance(values, Mapping):
        return dict(values)
    found: dict[str, object] = {}
    for spec in [values] if isinstance(values, str) else values or ():
        name, equals, text = (part.strip() for part in str(spec).partition("="))
        if not name or not equals:
            raise InputError(f"cannot read --set {spec}: write INPUT=VALUE, such as sr=16000")
        if found.setdefault(name, text) != text:
            raise InputError(f"input {name} is set to both {found[name]} and {text}; keep one")
    return found


def show_value(value: object) -> str:
    if not isinstance(value, np.ndarray):
        return str(value)
    if value.size > _SHOWN_ELEMENTS:
        return f"{value.dtype}{list(value.shape)}"
    text = " ".join(np.array2string(value, separator=", ").split()).replace("[ ", "[")
    return text.lower() if value.dtype == bool else text


def settable_inputs(model: ir.Model) -> dict[str, ir.Value]:
    """The inputs that a caller can feed, by name."""
    return {str(value.name): value for value in callable_inputs(model)}


def find_input(model: ir.Model, name: str) -> ir.Value:
    inputs = settable_inputs(model)
    if name not in inputs:
        required = ", ".join(key for key, value in inputs.items() if not value.is_initializer())
        hint = f"its inputs are {required}" if required else "it needs none"
        raise InputError(f"the model has no input {name} to set; {hint}")
    return inputs[name]


def input_value(port: ir.Value, given: object) -> NDArray[np.generic]:
    """Text, numbers or an array, in an input's type and shape. One element fills a static shape."""
    if not isinstance(port.type, ir.TensorType):
        raise InputError(f"input {port.name} is not a tensor, so it cannot be set")
    axes, dtype = input_axes(port), port.type.dtype
    declared = dtype.name.lower() + ("" if axes is None else f"[{', '.join(map(str, axes))}]")
    refusal = f"cannot set {port.name} to {show_value(given)}: it is {declared}, so give"
    try:
        array = _typed(given, dtype)
    except (ValueError, TypeError, SyntaxError, ArithmeticError, RecursionError):
        raise InputError(f"{refusal} {_wanted(dtype)}, or a list of such") from None
    if axes is None:
        return array
    static = [size for size in axes if isinstance(size, int)]
    if array.ndim == 0 and len(static) == len(axes):
        if math.prod(static) * array.itemsize > _MAX_FILLED_BYTES:
            raise InputError(f"cannot set {port.name}: {declared} is too large to store; feed it")
        return np.full(static, array, array.dtype)
    sizes_fit = all(isinstance(axis, str) or axis == n for axis, n in zip(axes, array.shape))
    if array.ndim != len(axes) or not sizes_fit:
        example = "[" * len(axes) + "..." + "]" * len(axes)
        raise InputError(f"{refusal} {f'a list {example} of that shape' if axes else 'one value'}")
    return array


def _typed(given: object, dtype: ir.DataType) -> NDArray[np.generic]:
    """Raises where the type would change a value, other than by rounding a float."""
    if dtype == ir.DataType.STRING:
        is_list = isinstance(given, str) and _LIST_OF_TEXTS.match(given)
        return np.array(ast.literal_eval(str(given)) if is_list else given, str).astype(object)
    if isinstance(given, str):
        text = re.sub(r"\b[a-z]+\b", lambda word: _WORDS.get(word[0], word[0]), given.lower())
        given = ast.literal_eval(text.strip())
    exact = np.asarray(given)
    if exact.dtype.kind in "OSUc":
        raise ValueError("not real numbers")
    with np.errstate(all="ignore"):
        array = exact.astype(dtype.numpy())
    if dtype.is_floating_point():
        is_kept = np.array_equal(np.isfinite(array), np.isfinite(exact))
    else:
        is_kept = array.tolist() == exact.tolist()
    if not is_kept:
        raise ValueError("outside the type")
    return array


def _wanted(dtype: ir.DataType) -> str:
    if dtype == ir.DataType.BOOL:
        return "true or false"
    if dtype.is_integer():
        return f"a whole number from {dtype.min} to {dtype.max}"
    return "text" if dtype == ir.DataType.STRING else "a number within that type's range"


def as_tensor(array: NDArray[np.generic], name: str | None) -> ir.TensorProtocol:
    """What `input_value` gave, as a model stores it."""
    if array.dtype != object:
        return ir.Tensor(np.array(array, order="C"), name=name)
    texts = [str(text).encode() for text in array.flat]
    return ir.StringTensor(texts, shape=ir.Shape(array.shape), name=name)


def same_value(a: NDArray[np.generic], b: NDArray[np.generic]) -> bool:
    """Whether two values of one input are the same, to the bit."""
    if a.dtype == object:
        return bool(np.array_equal(a, b))
    return a.shape == b.shape and a.tobytes() == b.tobytes()


def fix_inputs(model: ir.Model, values: Mapping[str, object]) -> dict[str, NDArray[np.generic]]:
    """Make inputs constant and change nothing else, unlike the pass. Returns their typed values."""
    graph, arrays = model.graph, {}
    for name, given in values.items():
        port = find_input(model, name)
        arrays[name] = input_value(port, given)
        record_set_sizes(model, port, arrays[name].shape)
        port.const_value = as_tensor(arrays[name], name)
        port.shape = ir.Shape(arrays[name].shape)
        graph.initializers.add(port)
        if model.ir_version >= 4:  # before that, an initializer among the inputs is a constant
            graph.inputs.remove(port)
    return arrays


def with_values(model: ir.Model, values: InputValues) -> ir.Model:
    """The model, or a copy in which these inputs are constants, for reading."""
    if by_name := _by_name(values):
        model = model.clone()
        fix_inputs(model, by_name)
    return model

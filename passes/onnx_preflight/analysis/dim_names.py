"""Dim names that are expressions over other dims, such as `past_length + length`."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping

from onnx_preflight.analysis.symbolic import Int, Unknown, ceildiv, floordiv, maximum, minimum

_LONGEST_NAME = 200
_OPERATORS: dict[type[ast.operator], Callable[[Int, Int], Int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: floordiv,
}
# As SymPy prints a division.
_ROUNDINGS: dict[str, Callable[[Int, Int], Int]] = {"floor": floordiv, "ceiling": ceildiv}


def read_expression(name: str, dims: Mapping[str, Int]) -> Int | None:
    """What a name amounts to, if it is arithmetic on some of these dims and on nothing else."""
    if name.isidentifier() or len(name) > _LONGEST_NAME:
        return None
    try:
        tree = ast.parse(name.strip(), mode="eval").body
        has_dim = any(isinstance(part, ast.Name) and part.id in dims for part in ast.walk(tree))
        return _value(tree, dims) if has_dim else None
    except (SyntaxError, ValueError, Unknown):
        return None


def _value(tree: ast.expr, dims: Mapping[str, Int]) -> Int:
    match tree:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name) if name in dims:
            return dims[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand, dims)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(left, dims), _value(right, dims))
        case ast.Call(ast.Name(name), [ast.BinOp(top, ast.Div(), bottom)]) if name in _ROUNDINGS:
            return _ROUNDINGS[name](_value(top, dims), _value(bottom, dims))
        case ast.Call(ast.Name(name), [_, *_] as args) if name.lower() in ("min", "max"):
            sizes = [_value(arg, dims) for arg in args]
            return minimum(*sizes) if name.lower() == "min" else maximum(*sizes)
    raise Unknown

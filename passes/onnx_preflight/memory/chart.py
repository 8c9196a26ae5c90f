"""The picture of a plan: live memory over the node order."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

from onnx_preflight.errors import InputError
from onnx_preflight.memory.report import Plan
from onnx_preflight.storage import PICTURE
from onnx_preflight.units import show_bytes

_FORMATS = (".png", ".svg", ".pdf")
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


class _Level(NamedTuple):
    """A horizontal line, which is left out if it has no size."""

    name: str
    size: int | None
    color: str
    line_style: str


def check_chart_path(path: str | os.PathLike[str]) -> None:
    """Fail before the work is done, if the picture could not be drawn after it."""
    if Path(path).suffix.lower() not in _FORMATS:
        raise InputError(f"cannot draw {path}: end its name in one of {', '.join(_FORMATS)}")
    PICTURE.check(path)
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise InputError(
            "--plot needs matplotlib; install it, or this package's `plot` extra"
        ) from None


def draw_chart(plan: Plan, path: str | os.PathLike[str]) -> None:
    from matplotlib.figure import Figure

    levels = [
        _Level("ONNX Runtime, estimated", plan.ort_peak_bytes, "#b45309", "-"),
        _Level("ONNX Runtime, measured", plan.measured_bytes, "#111827", ":"),
        _Level("budget", plan.budget_bytes, "#dc2626", "-."),
        _Level("arena", plan.arena_bytes, "#047857", "--"),
    ]
    top = max(1, *(level.size or 0 for level in levels))
    power = 0  # the largest unit of which the axis shows at least two
    while power + 1 < len(_UNITS) and top >= 2 * 1024 ** (power + 1):
        power += 1
    unit = 1024**power
    least = "at least " if plan.unbounded else ""

    figure = Figure(figsize=(8, 4.2), dpi=120, layout="constrained")
    axes = figure.subplots()
    edges = [position - 0.5 for position in range(len(plan.curve) + 1)]
    live = f"live activations: {least}{show_bytes(plan.live_peak_bytes)}"
    axes.stairs([size / unit for size in plan.curve], edges, fill=True, color="#93c5fd", label=live)
    for name, size, color, style in levels:
        if size is not None:
            axes.axhline(size / unit, color=color, ls=style, label=f"{name}: {show_bytes(size)}")
    peak = plan.curve.index(plan.live_peak_bytes)
    at = f"peak at {_printable(plan.peak_node or 'the inputs', 40)}"
    axes.plot([peak], [plan.live_peak_bytes / unit], "o", color="#1d4ed8", label=at)
    sizes = ", ".join(f"{plan.label(dim)} = {plan.show(dim, n)}" for dim, n in plan.sizes.items())
    axes.set_title(_printable(sizes or "fixed sizes", 90), loc="left", fontsize=11)
    axes.set(xlabel="node, in the model's order", ylabel=_UNITS[power])
    axes.set(xlim=(edges[0], edges[-1]), ylim=(0, 1.08 * top / unit))
    axes.locator_params(axis="x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    with PICTURE.writing(path) as new:
        figure.savefig(new)


def _printable(text: str, width: int) -> str:
    """A name from the model, without control codes or matplotlib's math markup."""
    text = text if len(text) <= width else f"{text[: width - 3]}..."
    return "".join(c if c.isprintable() else "?" for c in text).replace("$", r"\$")

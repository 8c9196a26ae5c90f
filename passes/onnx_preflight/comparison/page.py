"""The report as one HTML page that needs nothing else. Every name goes through `_text`."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Sequence
from importlib import resources
from string import Template

from onnx_preflight.comparison.report import (
    CompareReport,
    Histogram,
    LayerError,
    show_cosine,
    show_error,
)

_HISTOGRAMS = 6
_MARKED = 3  # layers that the chart numbers
_WIDTH, _HEIGHT = 960, 260  # of the chart
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 16, 26, 24  # its margins


def render_page(report: CompareReport, a: str, b: str) -> str:
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    failures = [f"{o.name}: {o.failure}" for o in report.worst_outputs() if o.failure]
    limits = f"Each output needs a cosine of {report.min_cosine}"
    if report.min_top1 is not None:
        limits += f", and a top-1 agreement of {report.min_top1:.1%}"
    drawn = [layer for layer in report.layers if layer.histogram][:_HISTOGRAMS]
    return Template(template).substitute(
        a=_text(a),
        b=_text(b),
        verdict="pass" if report.ok else "fail",
        headline=_text(report.headline),
        reasons=_tags("p", failures[:3] or [f"{limits}."]),
        notes=_tags("li", report.notes),
        outputs="".join(_output_rows(report)),
        keep=_keep(report),
        depth=_depth_chart(report.layers),
        histograms="".join(map(_figure, drawn)) or "<p>No layer adds an error to speak of.</p>",
        traced=f"the worst {report.traced} of {report.samples}" if report.traced else "none",
        layers="".join(_layer_row(rank, layer) for rank, layer in enumerate(report.layers, 1)),
    )


def _text(text: str) -> str:
    """Control characters are spelled out, so that none can hide or turn the text around it."""
    plain = (c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return html.escape("".join(plain))


def _tags(tag: str, texts: Iterable[str], attributes: str = "") -> str:
    return "".join(f"<{tag}{attributes}>{_text(text)}</{tag}>" for text in texts)


def _output_rows(report: CompareReport) -> Iterable[str]:
    for output in report.worst_outputs():
        worst = output.worst or output  # an output that B lacks was not measured
        by_channel = "-" if output.channel_cosine is None else show_cosine(output.channel_cosine)
        cells = [*output.cells(), by_channel, worst.cells()[0]]
        verdict = "fail" if output.failure else "pass"
        yield (
            f"<tr><td class=name>{_text(output.name)}</td>{_tags('td', cells, ' class=number')}"
            f"<td class=name>{_text(worst.sample or '')}</td>"
            f"<td><span class='tag {verdict}'>{verdict}</span></td></tr>"
        )


def _keep(report: CompareReport) -> str:
    if not report.keep_fp32:
        return ""
    return (
        "<section><h2>Keep these nodes in fp32</h2><p class=hint>With them, B passed on every "
        "sample. Give the list to the converter as <code>node_block_list</code>, or to the "
        f"quantizer as <code>nodes_to_exclude</code>.</p><pre>{_text(repr(report.keep_fp32))}</pre>"
        "</section>"
    )


def _layer_row(rank: int, layer: LayerError) -> str:
    def number(error: float | None) -> str:
        if error is None:
            return "<td class=number data-key=-1>-</td>"
        return f"<td class=number data-key={min(error, 1e300)}>{show_error(error)}</td>"

    others = len(layer.nodes) - 1
    fused = f" <small title='{_text(', '.join(layer.nodes))}'>and {others} more</small>" * (
        others > 0
    )
    cause = f"<span class='tag fail'>{layer.cause}</span> " if layer.cause else ""
    return (
        f"<tr><td class=number data-key={rank}>{rank}</td>"
        f"<td class=name>{_text(layer.node)}{fused}</td><td>{_text(layer.op_type)}</td>"
        f"<td class=number data-key={layer.position}>{layer.position}</td>"
        f"{number(layer.error)}{number(layer.accumulated)}"
        f"<td>{cause}{_text(layer.why or '')}</td></tr>"
    )


def _depth_chart(layers: Sequence[LayerError]) -> str:
    """A bar for the error that each layer adds, and a line for all the error so far."""
    errors = [e for layer in layers for e in (layer.error, layer.accumulated) if e]
    logs = [math.log10(error) for error in errors if math.isfinite(error)] or [-2.0]
    has_infinite = math.inf in errors
    high = math.floor(max(logs)) + 1 + has_infinite
    low = max(math.floor(min(logs)), min(high - 6, -4))
    in_order = sorted(layers, key=lambda layer: layer.position)
    slot = (_WIDTH - _LEFT - _RIGHT) / max(len(layers), 1)
    floor = _HEIGHT - _BOTTOM

    def y(error: float) -> float:
        level = min(max(math.log10(error), low), high) if error else low
        return round(floor - (level - low) / (high - low) * (floor - _TOP), 1)

    parts = []
    for level in sorted({*range(high, low, -1 - (high - low) // 9), low}):
        top = y(10.0**level)
        text = "∞" if has_infinite and level == high else f"{10.0**level * 100:g}%"
        parts.append(f"<line class=grid x1={_LEFT} x2={_WIDTH - _RIGHT} y1={top} y2={top} />")
        parts.append(f"<text class=end x={_LEFT - 8} y={top + 4}>{text}</text>")
    tops: dict[int, tuple[float, float]] = {}
    points, width = [], min(max(slot * 0.7, 1.5), 28)
    for index, layer in enumerate(in_order):
        x, top = round(_LEFT + (index + 0.5) * slot, 1), y(layer.error)
        if layer.error:
            parts.append(
                f"<rect class={'b' if layer.cause else 'a'} x={x - width / 2:.1f} y={top} "
                f"width={width:.1f} height={floor - top:.1f}><title>{_text(layer.node)}: "
                f"{show_error(layer.error)}</title></rect>"
            )
            tops[layer.position] = x, top
        if layer.accumulated is not None:
            points.append(f"{x},{y(layer.accumulated)}")
    parts.append(f"<polyline points='{' '.join(points)}' />")
    marked: list[float] = []
    for rank, layer in enumerate(layers[:_MARKED], 1):
        x, top = tops.get(layer.position, (0, 0))
        if layer.error and all(abs(x - other) > 10 for other in marked):
            marked.append(x)
            parts.append(f"<text class='middle rank' x={x} y={top - 7}>{rank}</text>")
    parts.append(f"<text x={_LEFT} y={_HEIGHT - 6}>inputs</text>")
    parts.append(f"<text class=end x={_WIDTH - _RIGHT} y={_HEIGHT - 6}>outputs</text>")
    return _svg(_WIDTH, _HEIGHT, "The error along the depth of the model", parts)


def _figure(layer: LayerError) -> str:
    assert layer.histogram is not None
    return (
        f"<figure><figcaption><b class=name>{_text(layer.node)}</b><span>{_text(layer.op_type)}, "
        f"error {show_error(layer.error)}</span></figcaption>{_bars(layer.histogram)}"
        f"<p class=hint>{_text(layer.why or '')}</p></figure>"
    )


def _bars(histogram: Histogram) -> str:
    """The bins for 0 and for infinity stand apart. Heights are roots, so that rare values show."""
    low, high, ours, theirs = histogram
    bins, width, gap, floor = len(ours), 6, 22, 100
    most = max(*ours, *theirs, 1)

    def x(index: float) -> float:
        return 10 + index * width + gap * (index >= 1) + gap * (index > bins - 2)

    parts = [f"<line class=grid x1=0 x2={x(bins) + 10} y1={floor} y2={floor} />"]
    for side, counts in (("a", ours), ("b", theirs)):
        for index, count in enumerate(counts):
            if height := count and max(2, round((floor - 4) * math.sqrt(count / most))):
                place = f"x={x(index)} y={floor - height} width={width - 1} height={height}"
                parts.append(f"<rect class='{side} half' {place} />")
    ticks = {x(0) + 3: "0", x(bins - 1) + 3: "∞"}
    for level in range(low, high + 1, 1 + (high - low) // 6):
        tick = x(1) + (level - low) / (high - low) * (bins - 2) * width
        ticks[tick] = f"{10.0**level:g}" if -3 < level < 4 else f"1e{level}"
    parts += [f"<text class=middle x={at:.0f} y={floor + 15}>{t}</text>" for at, t in ticks.items()]
    return _svg(x(bins) + 10, floor + 20, "The magnitudes of A's and B's values", parts)


def _svg(width: float, height: float, label: str, parts: Iterable[str]) -> str:
    head = f"<svg viewBox='0 0 {width} {height}' role=img aria-label='{_text(label)}'>"
    return f"{head}{''.join(parts)}</svg>"

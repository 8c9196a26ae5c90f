"""What `compare` returns."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class OutputQuality:
    """One output over all samples. A measure that does not apply to it is None.

    Attributes:
        top1: The share of positions at which both pick the same class. For an output that holds
            no floats, the share of equal elements.
        channel_cosine: The lowest cosine of the channels that are judged apart, if any are.
        nonfinite: The number of values that are NaN or infinite in B alone.
        worst: The same measures on the worst sample, which its `sample` names.
        failure: Why it does not pass.
    """

    name: str
    cosine: float | None = None
    snr_db: float | None = None
    max_error: float | None = None
    top1: float | None = None
    channel_cosine: float | None = None
    nonfinite: int = 0
    sample: str | None = None
    worst: OutputQuality | None = None
    failure: str | None = None

    def to_json(self) -> dict[str, Any]:
        worst = self.worst
        return {
            "name": self.name,
            **self._measures(),
            "channel_cosine": _finite(self.channel_cosine),
            "nonfinite": self.nonfinite,
            "worst": worst and {"sample": worst.sample, **worst._measures()},
            "failure": self.failure,
        }

    def _measures(self) -> dict[str, float | None]:
        names = ("cosine", "snr_db", "max_error", "top1")
        return {name: _finite(getattr(self, name)) for name in names}

    def cells(self) -> list[str]:
        """Cosine, SNR, largest error and top-1 agreement, for people."""
        return [
            "-" if self.cosine is None else show_cosine(self.cosine),
            "-" if self.snr_db is None else f"{self.snr_db:.1f} dB".replace("inf dB", "exact"),
            "-" if self.max_error is None else f"{self.max_error:.3g}",
            "-" if self.top1 is None else f"{self.top1:.1%}",
        ]


class Histogram(NamedTuple):
    """How many of some values of A and of B have each magnitude.

    The first bin counts zeros, and the last NaN and infinity. Those between are of equal width, and
    reach from `10 ** low` to `10 ** high`.
    """

    low: int
    high: int
    a: list[int]
    b: list[int]


@dataclass(frozen=True)
class LayerError:
    """The error that a layer of B adds when it is given the inputs that A's layer had.

    Attributes:
        node: As A names it. If B has one layer for several `nodes` of A, the main one of them.
        error: Relative to the norm of A's result. It is infinite if B gives NaN or infinity.
        cause: `overflow`, `underflow`, `saturation`, `step`, `scale` or `nan`, if one can be seen.
        why: The cause in words.
        position: Of the node in A's order.
        accumulated: The error at this point when B runs on its own. Only a page measures it.
    """

    node: str
    op_type: str
    error: float
    cause: str | None
    why: str | None
    nodes: tuple[str, ...]
    position: int
    accumulated: float | None = None
    histogram: Histogram | None = field(default=None, repr=False)

    def to_json(self) -> dict[str, Any]:
        return {
            "node": self.node,
            "op_type": self.op_type,
            "error": _finite(self.error),
            "snr_db": _finite(decibels(self.error)),
            "cause": self.cause,
            "why": self.why,
            "nodes": list(self.nodes),
        }


@dataclass(frozen=True)
class CompareReport:
    """How good B is as a copy of A.

    Attributes:
        layers: The worst first.
        keep_fp32: Nodes of A with which, in A's precision, B passed on every sample.
        mended: The outputs of that run.
        samples: How many ran.
        traced: On how many of them, the worst, the layers were measured.
        generated: Whether the inputs were made up.
    """

    outputs: tuple[OutputQuality, ...]
    layers: tuple[LayerError, ...]
    keep_fp32: list[str]
    mended: tuple[OutputQuality, ...]
    samples: int
    traced: int
    generated: bool
    min_cosine: float
    min_top1: float | None
    notes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return not any(output.failure for output in self.outputs)

    @property
    def exit_status(self) -> int:
        return 0 if self.ok else 1

    @property
    def headline(self) -> str:
        kind = "generated input" if self.generated else "sample"
        samples = f"{self.samples:,} {kind}{'s' * (self.samples != 1)}"
        return f"B {'passes' if self.ok else 'fails'} on {samples}"

    def worst_outputs(self) -> list[OutputQuality]:
        """Those that fail, and then the others by their cosine."""
        return sorted(self.outputs, key=lambda o: (not o.failure, o.cosine or 0))

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "outputs": [output.to_json() for output in self.outputs],
            "layers": [layer.to_json() for layer in self.layers],
            "keep_fp32": self.keep_fp32,
            "mended": [output.to_json() for output in self.mended],
            "samples": self.samples,
            "traced": self.traced,
            "generated": self.generated,
            "min_cosine": self.min_cosine,
            "min_top1": self.min_top1,
            "notes": list(self.notes),
        }


def decibels(error: float) -> float:
    """The ratio of signal to noise that a relative error amounts to."""
    return -20 * math.log10(error) + 0.0 if error else math.inf


def show_cosine(cosine: float) -> str:
    """Rounded down, so that it never seems to reach a limit that it misses."""
    return f"{math.floor(cosine * 1e5 + 1e-6) / 1e5:.5f}"


def show_error(error: float) -> str:
    if math.isinf(error):
        return "infinite"
    return f"{error:,.0%}" if error >= 0.1 else f"{100 * error:.2g}%"


def _finite(number: float | None) -> float | None:
    """JSON has no infinity."""
    return number if number is not None and math.isfinite(number) else None

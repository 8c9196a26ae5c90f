"""Everything that a caller can say about a verification."""

from __future__ import annotations

from dataclasses import dataclass, field

from onnx_preflight.conditions import Condition
from onnx_preflight.dims import DimSpecs
from onnx_preflight.runtime import Libraries, Settings
from onnx_preflight.value_ranges import RangeSpecs
from onnx_preflight.verification.compare import Tolerance
from onnx_preflight.verification.inputs import Inputs


@dataclass(frozen=True, kw_only=True)
class VerifyOptions:
    """The keywords of `verify`, which explains them. Their values are checked on use."""

    dims: DimSpecs = None
    condition: Condition = field(default_factory=Condition)
    inputs: Inputs = None
    range: RangeSpecs = None
    rtol: float | None = None
    atol: float | None = None
    seed: int = 0
    exact: bool = False
    provider: str | None = None
    custom_ops: Libraries = None
    time_limit: float | None = None
    memory_limit: int | str | None = None
    prove_only: bool = False

    @property
    def settings(self) -> Settings:
        """How the worker runs the models."""
        return Settings(
            provider=self.provider,
            custom_ops=self.custom_ops,
            time_limit=self.time_limit,
            memory_limit=self.memory_limit,
            seed=self.seed,
        )

    @property
    def tolerance(self) -> Tolerance:
        return Tolerance(self.rtol, self.atol)

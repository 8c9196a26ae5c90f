"""What every pass shares: remarks, and an honest `modified`."""

from __future__ import annotations

import abc
from typing import ClassVar

import onnx_ir as ir

from onnx_preflight.graph import label
from onnx_preflight.remarks import Remark, emit


class RewritePass(ir.passes.InPlacePass):
    """An in-place pass that has modified the model exactly when it remarked that it did.

    Attributes:
        remarks: The decisions of the latest call.
    """

    name: ClassVar[str]  # as in `--passes`

    def __init__(self) -> None:
        self.remarks: list[Remark] = []

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def call(self, model: ir.Model) -> ir.passes.PassResult:
        self.remarks = []
        self._rewrite(model)
        for remark in self.remarks:
            emit(remark)
        return ir.passes.PassResult(model, any(remark.applied for remark in self.remarks))

    @abc.abstractmethod
    def _rewrite(self, model: ir.Model) -> None: ...

    def _applied(self, where: ir.Node | str, message: str, *, warning: bool = False) -> None:
        self._remark(where, True, message, warning)

    def _left(self, where: ir.Node | str, reason: str, *, warning: bool = False) -> None:
        self._remark(where, False, reason, warning)

    def _remark(self, where: ir.Node | str, applied: bool, message: str, warning: bool) -> None:
        node = where if isinstance(where, str) else label(where)
        self.remarks.append(Remark(self.name, node, applied, message, warning))

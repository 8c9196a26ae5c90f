"""The releases of ONNX Runtime: what each loads, and how to write a model for an older one."""

from onnx_preflight.targets.releases.carriers import Carrier, carried_operands
from onnx_preflight.targets.releases.installed import (
    find_release,
    install_arguments,
    installed_release,
)
from onnx_preflight.targets.releases.lowering import Lowering, lowering_for
from onnx_preflight.targets.releases.refusals import (
    Shortfall,
    opset_name,
    unmet_needs,
    unmet_versions,
)
from onnx_preflight.targets.releases.spellings import (
    STAND_INS,
    Spelling,
    is_same_version,
    spelled_for,
)
from onnx_preflight.targets.releases.table import RELEASES, Release

__all__ = [
    "RELEASES",
    "STAND_INS",
    "Carrier",
    "Lowering",
    "Release",
    "Shortfall",
    "Spelling",
    "carried_operands",
    "find_release",
    "install_arguments",
    "installed_release",
    "is_same_version",
    "lowering_for",
    "opset_name",
    "spelled_for",
    "unmet_needs",
    "unmet_versions",
]

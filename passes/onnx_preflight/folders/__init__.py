"""A folder of models, configs and tokenizers, wherever a command takes a model.

Each decorator lets a function of model files take folders too, and then give a `FolderReport`.
"""

from onnx_preflight.folders.commands import checks_folders, rewrites_folders, verifies_folders
from onnx_preflight.folders.report import FolderReport, ModelResult

__all__ = [
    "FolderReport",
    "ModelResult",
    "checks_folders",
    "rewrites_folders",
    "verifies_folders",
]

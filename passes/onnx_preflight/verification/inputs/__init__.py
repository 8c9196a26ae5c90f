"""The inputs that both models run on: the user's samples, or a search for generated ones."""

from onnx_preflight.verification.inputs.generator import InputGenerator, Recipe, Style
from onnx_preflight.verification.inputs.sample_files import save_feed
from onnx_preflight.verification.inputs.samples import Inputs, Sample, read_samples, unused_note
from onnx_preflight.verification.inputs.search import InputSearch

__all__ = [
    "InputGenerator",
    "InputSearch",
    "Inputs",
    "Recipe",
    "Sample",
    "Style",
    "read_samples",
    "save_feed",
    "unused_note",
]

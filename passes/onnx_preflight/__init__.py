"""Exact, verified ONNX passes that make an exported model safe to ship."""

import lazy_loader

__version__ = "0.3.0"

# The public names are listed in __init__.pyi. They load on first use, so that `--help` never
# imports onnx.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

import sys

from onnx_preflight.cli import run

sys.exit(run())

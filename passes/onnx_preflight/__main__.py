import sys

from onnx_preflight.cli import main

sys.exit(main())

"""These tests need the target runtimes. `make test-targets` installs them."""

from contextlib import ExitStack
from functools import cache

import onnx_ir as ir
import pytest

from support import session
from target_runs import RTOL, fault, started


@pytest.fixture(scope="session")
def fault_in():
    """Says what a target gets wrong on a model, or None. ONNX Runtime gives the right results."""
    with ExitStack() as stack:
        runtime_of = cache(lambda target: stack.enter_context(started(target)))

        def find(target, model, feeds, rtol=RTOL):
            runtime, reference = runtime_of(target), session(model)
            path = runtime.scratch / "model.onnx"
            ir.save(model, path)
            return fault(runtime, path, [(feed, reference.run(None, feed)) for feed in feeds], rtol)

        yield find

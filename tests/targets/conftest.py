"""These tests need the target runtimes. `make test-targets` installs them."""

from contextlib import ExitStack
from functools import cache
from pathlib import Path

import onnx_ir as ir
import pytest

from support import session
from target_runs import fault, started

SHARED_PAGE = Path(__file__).with_name("shared_page.py")


@pytest.fixture(scope="session")
def fault_in():
    """Says what a target gets wrong on a model, or None. ONNX Runtime gives the right results."""
    with ExitStack() as stack:
        runtime_of = cache(lambda *which: stack.enter_context(started(*which)))

        def fault_with(runtime, model, runs):
            path = runtime.scratch / "model.onnx"
            ir.save(model, path)
            return fault(runtime, path, runs)

        def find(target, model, feeds, *, likely_right=False):
            reference = session(model)
            runs = [(feed, reference.run(None, feed)) for feed in feeds]
            # A new page costs a second, and is needed only to be sure whose fault a fault is.
            if likely_right and target == "webgpu":
                if not fault_with(runtime_of(target, SHARED_PAGE), model, runs):
                    return None
            return fault_with(runtime_of(target), model, runs)

        yield find

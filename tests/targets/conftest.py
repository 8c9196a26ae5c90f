"""These tests need the target runtimes. `make test-targets` installs them."""

from contextlib import ExitStack
from functools import cache
from pathlib import Path

import onnx_ir as ir
import pytest

from support import session
from target_runs import BACKENDS, fault, started

SHARED_PAGE = Path(__file__).with_name("shared_page")


@pytest.fixture(scope="session")
def fault_in():
    """Says what a target, or one backend, gets wrong on a model, or None.

    ONNX Runtime gives the right results.
    """
    with ExitStack() as stack:
        runtime_of = cache(lambda driver: stack.enter_context(started(driver)))

        def fault_with(runtime, model, runs):
            path = runtime.scratch / "model.onnx"
            ir.save(model, path)
            return fault(runtime, path, runs)

        def fault_of(driver, model, runs, likely_right):
            # A new page costs a second, and is needed only to be sure whose fault a fault is.
            if likely_right and (shared := SHARED_PAGE / driver.name).exists():
                if not fault_with(runtime_of(shared), model, runs):
                    return None
            return fault_with(runtime_of(driver), model, runs)

        def find(where, model, feeds, *, likely_right=False):
            reference = session(model)
            runs = [(feed, reference.run(None, feed)) for feed in feeds]
            drivers = [driver for name, (target, driver) in BACKENDS.items() if where in (name, target)]  # fmt: skip
            assert drivers, where
            faults = (fault_of(driver, model, runs, likely_right) for driver in drivers)
            return next(filter(None, faults), None)

        yield find

"""Some test graphs need a recent text parser, although the product does not."""

import onnx
import pytest
from packaging.version import Version

_HAS_OLD_PARSER = Version(onnx.__version__) < Version("1.23")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    try:
        return (yield)
    except Exception as error:
        if _HAS_OLD_PARSER and "[ParseError at position" in str(error):
            pytest.skip(f"the text parser of onnx {onnx.__version__} cannot read this graph")
        raise


pytest_runtest_setup = pytest_runtest_call  # a fixture may parse too

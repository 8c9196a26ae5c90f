"""The rules of the source tree that import-linter's contracts cannot state."""

import graphlib
import re
from collections import Counter

import grimp
import pytest

from support import ROOT

PACKAGE = "onnx_preflight"


@pytest.fixture(scope="module")
def imports():
    """What each module imports, in functions and under TYPE_CHECKING too."""
    graph = grimp.build_graph(PACKAGE, cache_dir=None)
    return {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}


def test_no_module_is_in_an_import_circle(imports):
    order = list(graphlib.TopologicalSorter(imports).static_order())  # raises on a circle
    assert set(order) == set(imports)


def test_a_package_is_used_through_its_init(imports):
    def top(name):
        return name.split(".")[:2]

    reaching = [
        f"{importer} imports {imported}"
        for importer, used in imports.items()
        for imported in used
        if top(importer) != top(imported) and imported.count(".") > 1
    ]
    assert reaching == []


def test_no_folder_is_crowded():
    folders = [init.parent for init in (ROOT / "passes").rglob("__init__.py")]
    sizes = {folder.name: len(list(folder.glob("[!_]*.py"))) for folder in folders}
    assert {name: size for name, size in sizes.items() if size > 14} == {}


def test_no_public_class_shares_its_name_with_a_class_or_an_alias():
    text = "\n".join(path.read_text(encoding="utf-8") for path in (ROOT / "passes").rglob("*.py"))
    aliases = set(re.findall(r"(?m)^([A-Z][a-z]\w*) = ", text))
    names = Counter([*re.findall(r"(?m)^class ([A-Z]\w*)", text), *aliases])
    assert [name for name, count in names.items() if count > 1] == []

"""The import contracts order the packages. This orders the files within them."""

import graphlib

import pytest


def test_no_files_import_each_other():
    """Imports inside functions, and those only for type checkers, count too."""
    graph = pytest.importorskip("grimp").build_graph("conceptlens", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(imports) > 100
    graphlib.TopologicalSorter(imports).prepare()  # It raises an error that shows the cycle.

"""No module imports one that leads back to it."""

import ast
import graphlib
from importlib.util import resolve_name

import pytest

from .helpers import ROOT

PACKAGES = ["runtime", "mamnet", "calibration", "export", "benchmarks"]


def imports_in(node):
    """Also those within functions, but not those that only a type checker sees."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        yield node
    elif not (isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING")):
        for child in ast.iter_child_nodes(node):
            yield from imports_in(child)


def import_graph(root, package):
    files = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (root / package).rglob("*.py")
    }
    graph = {}
    for module, path in files.items():
        graph[module] = targets = set()
        for node in imports_in(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                targets |= {alias.name for alias in node.names}
                continue
            base = resolve_name("." * node.level + (node.module or ""), ".".join(path.parent.relative_to(root).parts))
            targets |= {name if (name := f"{base}.{alias.name}") in files else base for alias in node.names}
        targets.intersection_update(files)
    return graph


@pytest.mark.parametrize("package", PACKAGES)
def test_there_is_no_circle_of_imports(package):
    graph = import_graph(ROOT, package)
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph) > 3


def test_a_circle_through_a_function_would_be_found(tmp_path):
    (tmp_path / "p").mkdir()
    (tmp_path / "p" / "a.py").write_text("from . import b")
    (tmp_path / "p" / "b.py").write_text("def f():\n    from .a import g")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(tmp_path, "p")).prepare()

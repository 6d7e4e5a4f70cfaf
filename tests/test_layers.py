"""Imports point down the layers and never go round in a circle. Late and TYPE_CHECKING imports count too."""

import ast
from graphlib import TopologicalSorter

import pytest

from tests.support.processes import ROOT

# A module may import from its own line and from those below it.
LAYERS = [
    {"__main__", "integrations", "testing", "isolated_run"},
    {"cli"},
    {"web", "wp", "crontab"},
    {"__init__"},
    {"app"},
    {"stopping"},
    {"services"},
    {"operations"},
    {"scheduling"},
    {"dispatch"},
    {"execution"},
    {"guard"},
    {"locks"},
    {"store"},
    {"domain"},
    {"system"},
    {"errors"},
]


@pytest.fixture(scope="module")
def trees():
    """Each module's syntax tree, by its name."""
    return {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
        for path in (ROOT / "scheduler").rglob("*.py")
    }


@pytest.fixture(scope="module")
def imports(trees):
    """The package's modules that each module imports."""

    def imported(tree):
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, "a relative import would escape these checks"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in trees else node.module for name in names)

    return {module: set(imported(tree)) & trees.keys() for module, tree in trees.items()}


def depth(module):
    name = [*module.split("."), "__init__"][1]
    for number, layer in enumerate(LAYERS):
        if name in layer:
            return number
    pytest.fail(f"{name} has no place in LAYERS")


def test_imports_point_down_the_layers(imports):
    upward = {(module, other) for module in imports for other in imports[module] if depth(other) < depth(module)}
    assert upward == set()


def test_no_modules_import_each_other_in_a_circle(imports):
    assert len(list(TopologicalSorter(imports).static_order())) == len(imports)  # CycleError names the circle.


def test_only_app_touches_a_schedulers_services(trees):
    def is_intrusion(node):
        return isinstance(node, ast.Attribute) and node.attr == "_services" and ast.unparse(node.value) != "self"

    assert {module for module, tree in trees.items() if any(map(is_intrusion, ast.walk(tree)))} == {"scheduler.app"}


def test_only_one_module_asks_for_the_platform(trees):
    def asks(node):
        return isinstance(node, ast.Attribute) and ast.unparse(node) in ("sys.platform", "os.name")

    found = {module for module, tree in trees.items() if any(map(asks, ast.walk(tree)))}
    # The supervisor runs by itself.
    assert found == {"scheduler.system.platforms", "scheduler.execution.process.supervisor"}


def test_each_folder_says_what_is_inside(trees):
    folders = {module.rpartition(".")[0] for module in trees} - {""}
    assert [folder for folder in folders if not ast.get_docstring(trees[folder])] == []

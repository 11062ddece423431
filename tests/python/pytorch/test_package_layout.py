"""Static checks of halfwire.torch: where it uses torch's private API, and how it imports itself."""

import ast
import graphlib
import importlib.util
import re
from collections import namedtuple
from pathlib import Path

import pytest

import halfwire

PACKAGE_DIRECTORY = Path(halfwire.__file__).parent
PRIVATE_NAME = re.compile(r"_(?!_|halfwire)\w+")
STACK_NAMES = {"currentframe", "extract_stack", "walk_stack", "f_back", "f_code", "f_locals"}


def parse_modules():
    """Returns the syntax tree of each module of halfwire.torch, by its qualified name."""
    trees = {}
    for path in sorted((PACKAGE_DIRECTORY / "torch").rglob("*.py")):
        parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
        trees[".".join(parts)] = ast.parse(path.read_text())
    return trees


def find_defined_names(tree):
    """Returns the functions and variables that `tree` defines, and its attributes of `self`."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                names.add(name)
            case ast.Name(name, ast.Store()):
                names.add(name)
    return names


def find_imports(tree):
    """Returns the absolute or relative dotted name of each import, by the name that it binds."""
    imports = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            is_from = isinstance(node, ast.ImportFrom)
            prefix = (
                "." * node.level + (f"{node.module}." if node.module else "") if is_from else ""
            )
            imports |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    return imports


def get_root_name(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def find_private_uses(tree):
    """Returns the private names, stack lookups and monkey patches in `tree` that are not ours."""
    native_stubs = ast.parse((PACKAGE_DIRECTORY / "_core.pyi").read_text())
    allowed_names = find_defined_names(tree) | find_defined_names(native_stubs)
    allowed_names |= set(dir(namedtuple("Empty", [])))
    imports = find_imports(tree)
    own_imports = {name for name, source in imports.items() if source.startswith(".")}
    foreign_imports = imports.keys() - own_imports

    candidates = [part for name in foreign_imports for part in imports[name].split(".")]
    patches = []
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ctx=ast.Store()) if get_root_name(node) in foreign_imports:
                patches.append(ast.unparse(node))
            case ast.Attribute(attr=name) if get_root_name(node) not in own_imports:
                candidates.append(name)
            case ast.Constant(str(text)) if re.fullmatch(r"[\w.]+", text):
                candidates += text.split(".")
    names = set(candidates) - allowed_names
    return (
        {name for name in names if PRIVATE_NAME.fullmatch(name)} | names & STACK_NAMES | {*patches}
    )


def build_import_graph():
    """Returns the modules of halfwire.torch that each of its modules imports."""
    trees = parse_modules()
    graph = {}
    for module, tree in trees.items():
        package = module.rpartition(".")[0]
        graph[module] = set()
        for source in find_imports(tree).values():
            name = importlib.util.resolve_name(source, package)
            targets = (name, name.rpartition(".")[0])
            graph[module] |= {
                *targets,
                *(f"{target}.__init__" for target in targets),
            } & trees.keys()
    return graph


def test_only_compat_uses_private_torch_names():
    uses = {module: find_private_uses(tree) for module, tree in parse_modules().items()}
    assert uses.pop("halfwire.torch._compat")
    assert {module: names for module, names in uses.items() if names} == {}


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch._dynamo", "_dynamo"),
        ("from torch._C import Graph", "_C"),
        ("from torch import _foreach_add_ as add", "_foreach_add_"),
        ("self.parameter._version", "_version"),
        ("getattr(model, '_orig_mod', model)", "_orig_mod"),
        ("attrgetter('grad._version')", "_version"),
        ("import inspect; inspect.currentframe()", "currentframe"),
        ("import torch; torch.Tensor.backward = None", "torch.Tensor.backward"),
    ],
)
def test_private_use_is_detected(source, expected):
    assert find_private_uses(ast.parse(source)) == {expected}


def test_imports_have_no_cycle():
    graphlib.TopologicalSorter(build_import_graph()).prepare()


def test_only_the_package_root_imports_the_optimizer_subpackage():
    prefix = "halfwire.torch._optimizer."
    importers = {
        module
        for module, imported in build_import_graph().items()
        if not module.startswith(prefix) and any(name.startswith(prefix) for name in imported)
    }
    assert importers == {"halfwire.torch.__init__"}

"""Static views of src/megawatt: its modules, their imports and their kernels."""

import ast
import functools
import re
from pathlib import Path

import megawatt

SOURCE = Path(megawatt.__file__).parent
_CUDA_KERNEL = re.compile(r"__global__\s+void\s+(?:__\w+__\((?:[^()]|\([^()]*\))*\)\s*)*(\w+)\s*\(")


@functools.cache
def modules(package=SOURCE):
    """Returns the syntax tree of each module, by its dotted name."""
    paths = {".".join(path.relative_to(package.parent).with_suffix("").parts): path for path in package.rglob("*.py")}
    return {name.removesuffix(".__init__"): ast.parse(path.read_bytes()) for name, path in sorted(paths.items())}


def import_graph(package=SOURCE):
    """Returns the package's modules that each of its modules imports at run time, in functions too."""
    trees = modules(package)
    return {name: sorted(set(_runtime_imports(tree, trees)) & trees.keys()) for name, tree in trees.items()}


def _runtime_imports(node, known):
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        submodules = (f"{node.module}.{alias.name}" for alias in node.names)
        yield from (name if name in known else node.module for name in submodules)
    for_types = isinstance(node, ast.If) and ast.unparse(node.test) in ("TYPE_CHECKING", "typing.TYPE_CHECKING")
    for child in node.orelse if for_types else ast.iter_child_nodes(node):
        yield from _runtime_imports(child, known)


def classes(package=SOURCE):
    """Returns (name, module) for each Python class, nested ones too."""
    nodes = ((node, module) for module, tree in modules(package).items() for node in ast.walk(tree))
    return [(node.name, module) for node, module in nodes if isinstance(node, ast.ClassDef)]


def launched_kernels(package=SOURCE):
    """Returns (name, module or file) for each `__global__` function, and each jit function that no other one calls."""
    trees = modules(package)
    called = {module: _names_in_jit_functions(tree) for module, tree in trees.items()}
    called_anywhere, kernels = set().union(*called.values()), []
    for module, tree in trees.items():
        for name in (node.name for node in tree.body if _is_jit_function(node)):
            if name.endswith("_kernel") or name not in (called[module] if name.startswith("_") else called_anywhere):
                kernels.append((name, module))
    for path in sorted([*package.rglob("*.cu"), *package.rglob("*.cuh")]):
        place = ".".join(path.relative_to(package.parent).parts)
        kernels += [(name, place) for name in _CUDA_KERNEL.findall(path.read_text(encoding="utf-8"))]
    return kernels


def _is_jit_function(node):
    decorators = node.decorator_list if isinstance(node, ast.FunctionDef) else ()
    return any(re.match(r"(\w+\.)*jit\b", ast.unparse(decorator)) for decorator in decorators)


def _names_in_jit_functions(tree):
    nodes = [node for function in ast.walk(tree) if _is_jit_function(function) for node in ast.walk(function)]
    return {node.id for node in nodes if isinstance(node, ast.Name)} | {
        node.attr for node in nodes if isinstance(node, ast.Attribute)
    }

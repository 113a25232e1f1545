import ast
import graphlib
import os
import re
import subprocess
import sys
from collections import defaultdict

import pytest
from source_tree import SOURCE, classes, import_graph, launched_kernels

from megawatt.graph.origin import LIBRARIES

LAYERS = [
    "runtime", "tiles", "measure", "ops", "extend", "nn", "compat", "graph", "engines", "patch", "profiler",
    "harness", "lab", "cli", "__main__",
]  # fmt: skip


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    for path in set(SOURCE.rglob("*.py")) - {SOURCE / "__init__.py"}:
        own = LAYERS.index(path.relative_to(SOURCE).parts[0].removesuffix(".py"))
        for package, layer, *_ in (f"{name}.".split(".") for name in imports_of(path)):
            if package == "megawatt" and layer != "__version__":
                assert LAYERS.index(layer) <= own, f"{path} imports {layer}"


def cycles_in(graph):
    """Returns import cycles, each as "a -> b -> a". One edge of each is cut, so that the next one shows."""
    graph, cycles = {module: list(imported) for module, imported in graph.items()}, []
    while True:
        try:
            graphlib.TopologicalSorter(graph).prepare()
        except graphlib.CycleError as error:
            importer, imported, *rest = reversed(error.args[1])
            cycles.append(" -> ".join((importer, imported, *rest)))
            graph[importer].remove(imported)
        else:
            return cycles


def duplicates(definitions):
    places = defaultdict(list)
    for name, place in definitions:
        places[name].append(place)
    return {name: found for name, found in places.items() if len(found) > 1}


def test_no_import_cycles():
    cycles = cycles_in(import_graph())
    assert not cycles, "\n".join(cycles)


def test_no_two_classes_share_a_name():
    assert duplicates(classes()) == {}


def test_no_two_launched_kernels_share_a_name():
    """A profiler shows a kernel by its name alone."""
    assert {"gemm_kernel", "attention_forward_sm90_kernel", "gemm_sm90_kernel"} <= dict(launched_kernels()).keys()
    assert duplicates(launched_kernels()) == {}


def write_package(folder, files):
    (package := folder / "pkg").mkdir()
    for name, text in files.items():
        (package / name).write_text(text)
    return package


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("import pkg.a", 1),
        ("from pkg import a", 1),
        ("from pkg import VALUE", 1),
        ("def f():\n    from pkg.a import VALUE", 1),
        ("if TYPE_CHECKING:\n    import pkg.a", 0),
        ("if TYPE_CHECKING:\n    pass\nelse:\n    import pkg.a", 1),
        ("from pkg import c", 0),
    ],
)
def test_the_check_finds_a_planted_cycle(text, count, tmp_path):
    files = {"__init__.py": "from pkg.a import VALUE", "a.py": "import pkg.b", "b.py": text, "c.py": ""}
    assert len(cycles_in(import_graph(write_package(tmp_path, files)))) == count


def test_the_checks_find_planted_duplicates(tmp_path):
    python = "class Tile: ...\n@triton.jit\ndef _helper(): ...\n@triton.jit(debug=True)\ndef add(): _helper()"
    cuda = 'extern "C" __global__ void __launch_bounds__(32 * (1 + WARPS), 1)\nadd(float* x) {}'
    package = write_package(tmp_path, {"a.py": python, "b.py": python, "c.cu": cuda})
    assert duplicates(classes(package)) == {"Tile": ["pkg.a", "pkg.b"]}
    assert duplicates(launched_kernels(package)) == {"add": ["pkg.a", "pkg.b", "pkg.c.cu"]}


def test_only_the_integrations_import_other_libraries():
    for path in set(SOURCE.rglob("*.py")) - set((SOURCE / "patch" / "integrations").rglob("*.py")):
        packages = {name.partition(".")[0] for name in imports_of(path)}
        assert not packages & (LIBRARIES - {"torch"}), path


def test_private_names_of_torch_and_triton_are_in_one_file():
    for path in set(SOURCE.rglob("*.py")) - {SOURCE / "runtime" / "private.py"}:
        nodes = ast.walk(ast.parse(path.read_text()))
        names = (*imports_of(path), *(ast.unparse(node) for node in nodes if type(node) is ast.Attribute))
        assert not [name for name in names if re.match(r"(torch|triton)(\.\w+)*\._[a-zA-Z]", name)], path


def python(program):
    environment = os.environ | {"PYTHONPATH": str(SOURCE.parent), "TRITON_INTERPRET": "0"}
    subprocess.run([sys.executable, "-c", program], check=True, env=environment)


def test_importing_touches_no_gpu_and_no_heavy_package():
    python(
        "import sys, torch, megawatt, megawatt.cli\n"
        "assert not torch.cuda.is_initialized()\n"
        "assert not {'triton', 'transformers', 'torch._dynamo'} & set(sys.modules)"
    )


def test_works_without_triton_or_transformers():
    python(
        "import sys; sys.modules.update(triton=None, transformers=None)\n"
        "import torch, megawatt\n"
        "model = megawatt.optimize(torch.nn.RMSNorm(4))\n"
        "assert torch.allclose(model(torch.ones(2, 4)), torch.ones(2, 4))\n"
        "assert 'Triton is not installed' in str(megawatt.explain(model))"
    )

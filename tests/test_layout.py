import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import megawatt
from megawatt.graph.origin import LIBRARIES

SOURCE = Path(megawatt.__file__).parent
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

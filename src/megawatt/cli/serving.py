"""The `serve` command."""

import argparse
import importlib.util

from megawatt.cli.terminal import UsageError

_PACKAGES = ("transformers", "accelerate", "fastapi", "uvicorn", "openai")


def serve(arguments: argparse.Namespace) -> int:
    """Run transformers serve, with its options, on optimized models."""
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise UsageError(f"this needs {', '.join(missing)}: pip install {' '.join(missing)}")
    from megawatt.patch.integrations.transformers.batching.server import run_server

    run_server(arguments.rest)
    return 0

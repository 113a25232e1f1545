"""The server of transformers, with `optimize` applied to each model that it loads."""

import functools
from collections.abc import Sequence
from typing import Any

import typer
from transformers.cli.serve import Serve

from megawatt.patch.optimize import optimize
from megawatt.runtime import threads

threads.bystanders.add("transformers.cli.serving")  # whose threads pass requests on and print statistics


class OptimizingServer(Serve):  # type: ignore[misc]
    """Serve optimized models with an OpenAI-compatible API. The options are those of transformers serve."""

    def __setattr__(self, name: str, value: Any) -> None:
        """Finds the object that loads models, since the constructor takes none and does not return while it serves."""
        if hasattr(value, "_load_model"):
            value._load_model = functools.partial(_load_optimized, value)  # which can go to the model's process
            for loaded in getattr(value, "loaded_models", {}).values():
                optimize(loaded.model)
        super().__setattr__(name, value)


def run_server(options: Sequence[str]) -> None:
    """Serves until it is interrupted, and then raises SystemExit."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(OptimizingServer)
    app(list(options), prog_name="megawatt serve")


def _load_optimized(loader: Any, *args: Any, **kwargs: Any) -> Any:
    return optimize(type(loader)._load_model(loader, *args, **kwargs))

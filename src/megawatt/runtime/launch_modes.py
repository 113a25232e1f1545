"""The modes that change what a launch does or costs in this thread."""

from concurrent.futures import Executor

import torch

from megawatt.runtime.settings import ThreadSetting

# Launchers allocate their outputs but launch nothing, so that each is its own fake implementation.
launches_skipped = ThreadSetting(False)
# Launches compile their kernels on this pool, and run nothing.
compile_pool = ThreadSetting[Executor | None](None)
will_be_replayed = ThreadSetting(False)


def launches_are_free() -> bool:
    """Returns whether this call is replayed without its Python, so that a kernel of ours is cheap to call."""
    return not torch.compiler.is_compiling() and will_be_replayed.value

"""What happens when the device runs out of memory in a call."""

import contextlib
import traceback
from collections.abc import Callable, Iterator

import torch


@contextlib.contextmanager
def freeing_on_out_of_memory(free: Callable[[], None], describe: Callable[[], str]) -> Iterator[None]:
    """Calls `free`, and raises an error that says what was being done and holds none of the call's tensors."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        message = (
            f"out of device memory {describe()}. The call's memory has been freed; try fewer or shorter sequences. "
            f"PyTorch reported: {error}"
        )
        free()
        # The error lives for as long as the caller's handler runs, in which it may well try again.
        cause: BaseException | None = error
        while isinstance(cause, torch.OutOfMemoryError):
            traceback.clear_frames(cause.__traceback__)
            cause.__traceback__, cause = None, cause.__context__
        raise torch.OutOfMemoryError(message) from None

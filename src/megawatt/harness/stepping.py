"""Runs a Trainer of transformers one optimizer step at a time."""

import contextvars
import queue
import sys
import threading
import traceback
from typing import Any

from megawatt.harness import models


class _StopTraining(BaseException):
    """Unwinds `train`, which has no way to stop before a step."""


class SteppedTrainer:
    """Calls `train` on a thread, which a callback blocks before each step. Only one thread runs at any time.

    Liger rebinds globals of the model's Python module for the whole process. Those are undone between steps, so that
    other trainers do not run its kernels.
    """

    def __init__(self, trainer: Any, model_class: type) -> None:
        # A thread that waits on a Queue counts as idle, so each trainer runs as it would alone in a process.
        self._resume, self._paused = queue.Queue[bool](), queue.Queue[BaseException | None]()
        self._globals, self._rebound = vars(sys.modules[model_class.__module__]), dict[str, Any]()
        self.trainer = trainer
        callback = models.transformers().TrainerCallback()
        callback.on_step_begin = self._pause
        trainer.add_callback(callback)
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=(self._train,), daemon=True)
        original = dict(self._globals)
        self._thread.start()
        try:
            self._wait()
        finally:
            self._rebound = {
                name: self._globals[name] for name in original if self._globals[name] is not original[name]
            }
            self._original = {name: original[name] for name in self._rebound}
            self._globals.update(self._original)

    def step(self) -> None:
        """Runs one step, its logging and the loading of the next batch."""
        self._globals.update(self._rebound)
        try:
            self._resume.put(True)
            self._wait()
        finally:
            self._globals.update(self._original)

    def close(self) -> None:
        self._resume.put(False)
        self._thread.join()

    def _train(self) -> None:
        try:
            self.trainer.train()
            raise RuntimeError("the trainer has no steps left")
        except _StopTraining:
            pass
        except BaseException as error:
            # A failed checkpoint pops thread-local hooks when its frame is freed, so that must be on this thread.
            traceback.clear_frames(error.__traceback__)
            self._paused.put(error)

    def _pause(self, *_: object, **__: object) -> None:
        self._paused.put(None)
        if not self._resume.get():
            raise _StopTraining

    def _wait(self) -> None:
        if (error := self._paused.get()) is not None:
            raise error

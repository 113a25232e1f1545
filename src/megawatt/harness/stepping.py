"""Runs a Trainer of transformers one optimizer step at a time."""

import contextvars
import queue
import threading
import traceback
from typing import Any

from megawatt.harness import models
from megawatt.harness.liger import IsolatedGlobals


class _StopTraining(BaseException):
    """Unwinds `train`, which has no way to stop before a step."""


class SteppedTrainer:
    """Calls `train` on a thread, which a callback blocks before each step. Only one thread runs at any time.

    Globals that the trainer rebinds for Liger hold only in its own steps.
    """

    def __init__(self, trainer: Any, isolated: IsolatedGlobals) -> None:
        # A thread that waits on a Queue counts as idle, so each trainer runs as it would alone in a process.
        self._resume, self._paused = queue.Queue[bool](), queue.Queue[BaseException | None]()
        self.trainer, self._isolated = trainer, isolated
        callback = models.transformers().TrainerCallback()
        callback.on_step_begin = self._pause
        trainer.add_callback(callback)
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=(self._train,), daemon=True)
        with isolated:
            self._thread.start()
            self._wait()

    def step(self) -> None:
        """Runs one step, its logging and the loading of the next batch."""
        with self._isolated:
            self._resume.put(True)
            self._wait()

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

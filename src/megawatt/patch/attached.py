"""The base of the patches that put methods of their own into a module's __dict__."""

from typing import Any

from megawatt.patch.base import Patch


class AttachedPatch(Patch):
    """A patch whose methods are left out of its module's state. A deep copy or a pickle attaches them again."""

    def install(self) -> None:
        super().install()
        self._is_installed = True
        self._attach()

    def remove(self) -> None:
        super().remove()
        self._is_installed = False

    def _attach(self) -> None:
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._is_installed:
            self._attach()

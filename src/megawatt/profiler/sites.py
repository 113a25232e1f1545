"""Attributes an op to its module and source line. It walks the stack, since module hooks would change what runs."""

import bisect
import os
import sys
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn

from megawatt.runtime import private

_CALL = nn.Module._call_impl.__code__
_LIBRARIES = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep, "<")


class Site(NamedTuple):
    path: str = ""  # the innermost module's, beginning with the class of the outermost
    line: str = ""


class Sites:
    def __init__(self) -> None:
        self.modules: dict[str, nn.Module] = {}
        self.roots: list[nn.Module] = []
        self._paths: dict[int, str] = {}
        # Autograd numbers its nodes as they are made, which maps a backward op to its forward.
        self._sequence_numbers: list[int] = []
        self._sites: list[Site] = []

    def here(self) -> Site:
        node, site = private.current_autograd_node(), self._on_stack()
        if node is None:
            sequence_number = private.next_autograd_node()
            if not self._sequence_numbers or sequence_number > self._sequence_numbers[-1]:
                self._sequence_numbers.append(sequence_number)
                self._sites.append(site)
        elif not site.path:  # with a path, a checkpoint is recomputing its forward
            index = bisect.bisect_right(self._sequence_numbers, node._sequence_nr())
            return self._sites[index] if index < len(self._sites) else Site()
        return site

    def _on_stack(self) -> Site:
        frame: FrameType | None = sys._getframe(2)
        callers, line = list[nn.Module](), ""
        while frame is not None and frame.f_code.co_name != "_engine_run_backward":
            if frame.f_code is _CALL:
                if not callers and (path := self._paths.get(id(frame.f_locals["self"]))) and line:
                    return Site(path, line)
                callers.append(frame.f_locals["self"])
            elif not line and not frame.f_code.co_filename.startswith(_LIBRARIES):
                line = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
            frame = frame.f_back
        for module in reversed(callers):
            if id(module) not in self._paths:
                self._add_root(module)
        return Site(self._paths[id(callers[0])] if callers else "", line)

    def _add_root(self, root: nn.Module) -> None:
        class_name = type(root).__name__
        same_class = sum(type(other).__name__ == class_name for other in self.roots)
        self.roots.append(root)
        for path, module in root.named_modules(prefix=f"{class_name} {same_class + 1}" if same_class else class_name):
            self.modules[path] = module
            self._paths.setdefault(id(module), path)

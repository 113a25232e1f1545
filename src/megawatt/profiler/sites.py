"""The module and the line that an op comes from. They are read from the stack, since hooks would change what runs."""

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
    path: str = ""  # of the innermost module, beginning with the class of the outermost
    line: str = ""


class Sites:
    def __init__(self) -> None:
        self.modules: dict[str, nn.Module] = {}
        self.roots: list[nn.Module] = []
        self._paths: dict[int, str] = {}
        # Autograd numbers its nodes as they are made, which leads from a backward to its forward.
        self._counts: list[int] = []
        self._sites: list[Site] = []

    def here(self) -> Site:
        node, site = private.current_autograd_node(), self._on_stack()
        if node is None:
            count = private.next_autograd_node()
            if not self._counts or count > self._counts[-1]:
                self._counts.append(count)
                self._sites.append(site)
        elif not site.path:  # with one, a checkpoint is running its forward again
            at = bisect.bisect_right(self._counts, node._sequence_nr())
            return self._sites[at] if at < len(self._sites) else Site()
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
                self._adopt(module)
        return Site(self._paths[id(callers[0])] if callers else "", line)

    def _adopt(self, root: nn.Module) -> None:
        kind = type(root).__name__
        twins = sum(type(other).__name__ == kind for other in self.roots)
        self.roots.append(root)
        for path, module in root.named_modules(prefix=f"{kind} {twins + 1}" if twins else kind):
            self.modules[path] = module
            self._paths.setdefault(id(module), path)

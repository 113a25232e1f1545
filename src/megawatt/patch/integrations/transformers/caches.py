"""Finds transformers' caches among a call's inputs, without importing transformers."""

import sys
from typing import Any

from megawatt.graph.call import Call

CACHE_MODULE = "transformers.cache_utils"


def caches_of(call: Call) -> list[Any]:
    kind = sys.modules[CACHE_MODULE].Cache
    return [x for x in call.inputs if isinstance(x, kind)]

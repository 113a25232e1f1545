"""The public way to load MXFP4 experts, which imports transformers only when it is called."""

import importlib
from typing import Any


def mxfp4_config() -> Any:
    """Returns the `quantization_config` with which `from_pretrained` keeps gpt-oss's experts in 4 bits."""
    return importlib.import_module("megawatt.patch.integrations.transformers.mxfp4_quantizer").Mxfp4Config()

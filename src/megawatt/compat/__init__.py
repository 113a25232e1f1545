"""Drop-in replacements for PyTorch's scaled_dot_product_attention and the flash-attn package's functions."""

from megawatt.compat.flash import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from megawatt.compat.kvcache import flash_attn_with_kvcache
from megawatt.compat.padding import (
    index_first_axis,
    index_put_first_axis,
    pad_input,
    unpad_input,
    unpad_input_for_concatenated_sequences,
)
from megawatt.compat.rotary import apply_rotary_emb
from megawatt.compat.sdpa import scaled_dot_product_attention

__all__ = [
    "apply_rotary_emb",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "index_first_axis",
    "index_put_first_axis",
    "pad_input",
    "scaled_dot_product_attention",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]

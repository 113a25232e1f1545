"""Quantised copies of a model, on its device, as `from_pretrained` loads them. The head stays dense."""

import copy
import tempfile

import pytest
import torch
import transformers
from torch import nn

E4M3 = {"num_bits": 8, "type": "float"}
BY_TOKEN = E4M3 | {"strategy": "token", "dynamic": True}  # the inputs of FP8_DYNAMIC


def in_nf4(model, nested=True):
    pytest.importorskip("bitsandbytes", "0.50")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=nested,
        bnb_4bit_compute_dtype=model.dtype,
    )
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        quantised = _loaded(model, folder, quantization_config=config)
    for layer in quantised.modules():
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False  # or some CPUs would repack the weight in its first forward
    return quantised


def in_int4(model, group=128, symmetric=True):
    """With no group, each output channel has a scale."""
    scales = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return compressed(model, {"num_bits": 4, "type": "int", "symmetric": symmetric} | scales)


def in_fp8(model, block=None, inputs=None):
    """`block` is a size, a pair of them or "tensor"; with none, each output channel has a scale."""
    if block in (None, "tensor"):
        scales = {"strategy": block or "channel"}
    else:
        scales = {"strategy": "block", "block_structure": [block] * 2 if isinstance(block, int) else list(block)}
    return compressed(model, E4M3 | scales, inputs)


def compressed(model, weights, inputs=None, form=None, targets=("Linear",), ignore=("lm_head",)):
    """Writes a checkpoint with the compressor of compressed-tensors, and loads it."""
    library = pytest.importorskip("compressed_tensors")
    quantization, source = library.quantization, copy.deepcopy(model)
    scheme = {"targets": list(targets), "weights": weights, "input_activations": inputs}
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=list(ignore))
    quantization.apply_quantization_config(source, config, show_progress=False)
    with torch.no_grad():
        for layer in source.modules():
            if hasattr(layer, "weight_scale"):
                _calibrate(layer, quantization.utils.calculate_qparams)
    compressor = library.ModelCompressor.from_pretrained_model(source, quantization_format=form)
    compressor.compress_model(source)
    with tempfile.TemporaryDirectory() as folder:
        source.save_pretrained(folder)
        compressor.update_config(folder)
        return _loaded(model, folder)


def dequantised(model):
    """Returns a copy of a model that is not optimized, with dense weights from its library's own dequantisation.

    A layer that quantises its input goes on doing so.
    """
    dense = copy.deepcopy(model)
    for name, layer in list(dense.named_modules()):
        if hasattr(getattr(layer, "weight", None), "quant_state"):
            functional = pytest.importorskip("bitsandbytes").functional
            weight = functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            plain = nn.Linear(layer.in_features, layer.out_features, bias=False, device="meta")
            plain.weight, plain.bias = nn.Parameter(weight, requires_grad=False), layer.bias
            dense.set_submodule(name, plain.train(layer.training))
        elif getattr(layer, "quantization_status", None) == "compressed":
            keeps_scheme = layer.quantization_scheme.input_activations is not None
            compressors = pytest.importorskip("compressed_tensors").compressors
            compressors.decompress_module(layer, leave_decompressed=keeps_scheme)
    for module in dense.modules():
        if (hook := vars(module).pop("ct_decompress_hook", None)) is not None:
            hook.remove()
    return dense


def _calibrate(layer, calculate_qparams):
    """Sets each scale and zero point from the range of its block."""
    args, weight, (rows, cols) = layer.quantization_scheme.weights, layer.weight, layer.weight.shape
    sizes = {"tensor": (rows, cols), "channel": (1, cols), "group": (1, args.group_size)}
    height, width = sizes.get(args.strategy, args.block_structure)
    blocks = nn.functional.pad(weight, (0, -cols % width, 0, -rows % height))
    blocks = blocks.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    scales, zero_points = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
    layer.weight_scale.copy_(scales.view_as(layer.weight_scale))
    layer.weight_zero_point.copy_(zero_points.view_as(layer.weight_scale))
    if hasattr(layer, "input_scale"):
        layer.input_scale.fill_(0.01)


def _loaded(model, folder, **options):
    options |= {"dtype": model.dtype, "attn_implementation": model.config._attn_implementation}
    return type(model).from_pretrained(folder, device_map={"": model.device}, **options).train(model.training)

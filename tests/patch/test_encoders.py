"""Encoders, vision models and encoder-decoders of transformers run every attention module on our kernel."""

import copy

import pytest
import torch
import transformers
from support import DEVICE, randn
from tiny import assert_near, tokens

import megawatt

pytestmark = pytest.mark.usefixtures("triton_forced")
TEXT = {"vocab_size": 61, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
BERT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
T5 = {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_heads": 2, "num_layers": 1, "num_decoder_layers": 1} | TEXT
WHISPER = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 32}.items()
} | {"d_model": 32, "num_mel_bins": 8, "max_source_positions": 9, "begin_suppress_tokens": None, "init_std": 0.2}
FAMILIES = {
    "bert": ("AutoModelForMaskedLM", BERT | TEXT | {"initializer_range": 0.2}),
    "vit": ("AutoModelForImageClassification", BERT | {"image_size": 16, "patch_size": 8, "initializer_range": 0.2}),
    "whisper": ("AutoModelForSpeechSeq2Seq", WHISPER | TEXT),
    # The second layer borrows the first one's bias. In bf16, one ReLU that rounds across zero would swamp a gradient.
    "t5": ("AutoModelForSeq2SeqLM", T5 | {"num_layers": 2, "feed_forward_proj": "gelu"}),
    "umt5": ("AutoModelForSeq2SeqLM", T5),
    "mpnet": ("AutoModel", BERT | TEXT),
}


def build(family, dtype=torch.float32):
    auto, sizes = FAMILIES[family]
    model = getattr(transformers, auto).from_config(transformers.AutoConfig.for_model(family, **sizes))
    return model.to(DEVICE, dtype).eval()


def padding(length, gap):
    mask = torch.ones(2, length, dtype=torch.long, device=DEVICE)
    mask[0, gap] = 0
    return mask


def source(family, dtype=torch.float32):
    if family == "vit":
        return {"pixel_values": randn(2, 3, 16, 16, dtype=dtype)}
    if family == "whisper":
        return {"input_features": randn(2, 8, 18, dtype=dtype)}
    return {"input_ids": tokens(), "attention_mask": padding(11, slice(6, None))}


def assert_all_on_our_kernel(model):
    report = megawatt.explain(model)
    parts = {path: part for path, part in model.named_modules() if hasattr(part, "is_causal")}
    assert parts
    for path, part in parts.items():
        assert report.patched[path] == "attention"
        assert {"attention", "attention_varlen"} & set(megawatt.explain(part).backends)
    assert not report.fallbacks


@pytest.mark.parametrize(
    ("family", "dtype"),
    [(family, dtype) for family in ("bert", "vit", "whisper", "t5") for dtype in (torch.float32, torch.bfloat16)],
    ids=str,
)
def test_outputs_and_gradients_are_stock(family, dtype):
    only = None if dtype == torch.float32 else "attention"  # the interpreter is slow in bf16
    model, inputs = megawatt.optimize(build(family, dtype), only=only, strict=True), source(family, dtype)
    if model.config.is_encoder_decoder:
        inputs |= {"decoder_input_ids": tokens(2, 5), "decoder_attention_mask": padding(5, slice(3, None))}
    report = megawatt.verify(model, **inputs)
    assert report.ok, report
    assert_all_on_our_kernel(model)


@pytest.mark.parametrize(("family", "cache"), [("whisper", "dynamic"), ("umt5", "dynamic"), ("t5", "static")])
def test_generation_gives_the_stock_scores(family, cache):
    stock, inputs = build(family), source(family)
    ours = megawatt.optimize(copy.deepcopy(stock), only="attention")
    inputs |= {"max_new_tokens": 3, "min_new_tokens": 3, "cache_implementation": cache, "disable_compile": True}
    found, wanted = (m.generate(**inputs, output_logits=True, return_dict_in_generate=True) for m in (ours, stock))
    assert_near(torch.stack(found.logits), torch.stack(wanted.logits))
    assert_all_on_our_kernel(ours)


def test_a_t5_query_that_sees_no_key_is_as_in_stock():
    """T5 starts its decoder with the padding token, so a mask made from the ids hides the first key."""
    stock = build("umt5")
    inputs = source("umt5") | {"decoder_input_ids": tokens(2, 5), "decoder_attention_mask": padding(5, 0)}
    with torch.no_grad():
        wanted = stock(**inputs).logits
        assert_near(megawatt.optimize(stock, only="attention")(**inputs).logits, wanted)


def test_a_ready_made_boolean_mask_runs_our_kernel():
    model, inputs = build("bert"), {"input_ids": tokens(), "attention_mask": randn(2, 1, 11, 11) < 0.5}
    wanted = model(**inputs).logits
    assert_near(megawatt.optimize(model, only="attention")(**inputs).logits, wanted)
    assert_all_on_our_kernel(model)


def test_explain_says_what_stays_stock():
    report = megawatt.explain(megawatt.optimize(build("mpnet")))
    assert "computes attention itself" in report.skipped["encoder.layer.0.attention.attn"]
    model = megawatt.optimize(build("whisper"))
    model.config._attn_implementation = "flex_attention"
    assert "switched to flex_attention" in str(megawatt.explain(model))


def test_a_layer_with_a_float_mask_and_a_position_bias_has_one_trace_for_all_lengths():
    stock = build("mpnet")
    ours = megawatt.optimize(copy.deepcopy(stock))
    for length in (7, 9):
        inputs = {"input_ids": tokens(2, length), "attention_mask": padding(length, slice(6, None))}
        assert_near(ours(**inputs)[0], stock(**inputs)[0])
    assert "mlp" in megawatt.explain(ours).backends
    assert len(ours.encoder.layer[0].forward.traces.entries) == 1

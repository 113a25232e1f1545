"""Tiny models of each kind that the decode loop runs, and views into its engines."""

import copy

import torch
from support import DEVICE
from tiny import MOE_FAMILIES, RECURRENT_FAMILIES, assert_near, build, tokens

import megawatt
from megawatt.patch.integrations.transformers.decoding.support import cache_name

WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 61, "global_head_dim": 32}
KINDS = (
    MOE_FAMILIES
    | RECURRENT_FAMILIES
    | {
        "deepseek_v3": MOE_FAMILIES["deepseek_v3"] | {"num_key_value_heads": 2, "num_hidden_layers": 1},
        "gemma3_text": WINDOWED,
        "gpt_oss": MOE_FAMILIES["gpt_oss"] | WINDOWED,
        # With its gated norm, the stock step of some releases mixes the rows of a batch.
        "falcon_h1": RECURRENT_FAMILIES["falcon_h1"] | {"mamba_rms_norm": False},
        "gemma4_text": GEMMA4
        | WINDOWED
        | {"num_hidden_layers": 4, "layer_types": 2 * WINDOWED["layer_types"], "num_kv_shared_layers": 2},
    }
)


def model_of(family, dtype=torch.float32, **changes):
    return build(family, dtype, **KINDS.get(family, {}) | changes).eval()


def with_ours(stock):
    return stock, megawatt.optimize(copy.deepcopy(stock))


def assert_our_loop(model):
    report = megawatt.explain(model)
    assert "decode" in report.backends, report.fallbacks
    assert not any(words in str(report) for words in ("stock loop", "own Python", "no drafts")), report.fallbacks


def assert_same_caches(found, expected):
    assert found.get_seq_length() == expected.get_seq_length()
    for ours, theirs in zip(found.layers, expected.layers, strict=True):
        for name in ("keys", "values"):
            if getattr(theirs, name, None) is not None:
                assert_near(getattr(ours, name), getattr(theirs, name), 1e-4)
        for name in ("conv_states", "recurrent_states"):
            if getattr(theirs, name, {}).get(0) is not None:
                assert_near(getattr(ours, name)[0], getattr(theirs, name)[0], 1e-4)


def given(model, cache):
    return {cache_name(model): cache}


def left_padded(length, starts=(0, 3), seed=0):
    mask = (torch.arange(length, device=DEVICE) >= torch.tensor(starts, device=DEVICE)[:, None]).long()
    return {"input_ids": tokens(len(starts), length, seed) * mask, "attention_mask": mask}


def exactly(count):
    return {"max_new_tokens": count, "min_new_tokens": count}


@torch.no_grad()
def stock_logits(model, input_ids, attention_mask):
    positions = (attention_mask.cumsum(1) - 1).clamp(min=0)
    return model(input_ids=input_ids, attention_mask=attention_mask, position_ids=positions, use_cache=False).logits


def stepped_logits(decoder, prompt, input_ids, attention_mask):
    """Returns the logits after the first `prompt` columns, and after each later one."""
    first = decoder.prefill(input_ids[:, :prompt], attention_mask[:, :prompt])
    return torch.stack([first, *map(decoder.step, input_ids[:, prompt:].t())], 1)


def idle_session(model):
    """Returns the session that an optimized model's last call of generate left."""
    return list(model.generate.analyses.current().idle.values())[-1]

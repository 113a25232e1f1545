"""A tiny model of any language model type of transformers, made by shrinking its default configuration."""

import dataclasses
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

HEADS = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (transformers.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
}
VOCABULARY = 96
_MAX_PARAMETERS = 8_000_000
_LAYERS = r"(num_hidden_|num_|n_|decoder_|encoder_|num_decoder_)layers?"
# The first pattern that matches a field's whole name gives its value.
_SIZES = {
    r".*(dropout|pdrop|layerdrop|jitter|drop_path|noise).*": 0.0,
    r".*vocab_size.*": VOCABULARY,
    r"hidden_size|d_model|n_embd|dim|emb_dim|embed_dim|embedding_size|embedding_dim|word_embed_proj_dim|lru_width": 32,
    r"intra_bottleneck_size|true_hidden_size|attention_hidden_size|(in|out)put_embedding_size|d_embed": 32,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|ff_dim|feed_forward_size).*|n_inner|d_ff|dff|d_inner|hidden_dim": 48,
    r"mamba_n_heads|mamba_num_heads": 4,
    r"mamba_d_ssm": 64,
    r".*(key_value_heads|kv_heads|num_query_groups|n_groups|n_group|topk_group|ngroups)": 1,
    r".*d_head": 16,
    r".*(attention_heads|_heads?)": 2,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*(head_dim|head_size|d_kv|kv_channels|lora_rank|d_state|state_size|per_layer_input)": 16,
    r".*(experts_per_tok(en)?|top_?k|selected_experts|moe_k)": 2,
    r".*shared_experts": 1,
    r".*_experts|zero_expert_num": 4,
    r"first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"max_position_embeddings|n_positions|max_seq_len|context_length": 128,
    r"sliding_window|local_attention|window_size|attention_chunk_size": 6,
    r".*chunk_size": 4,
    r"initializer_range|init_std": 0.1,
}
_OVERRIDES = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "reformer": {"axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
}


def types() -> list[tuple[str, str]]:
    return [(head, name) for head, (_, names) in HEADS.items() for name in names]


def candidates(head: str, name: str) -> Iterator[Any]:
    """Yields models, or the errors that kept them from being built. Families differ in which sizes must agree."""
    wider = {r".*(key_value|kv)_heads|.*attention_heads|n_head": 4, "head_dim": 8, "rotary_dim": 4}
    for layers, changes, fill_unset in ((2, {}, False), (2, {}, True), (2, wider, True), (4, {"head_dim": None}, True)):
        try:
            default = transformers.CONFIG_MAPPING[name]()
            fields = _shrunk(default, changes | {_LAYERS: layers}, head == "causal", fill_unset)
            config = type(default)(**fields | _OVERRIDES.get(name, {}))
            with torch.device("meta"):
                count = sum(each.numel() for each in HEADS[head][0].from_config(config).parameters())
            if count > _MAX_PARAMETERS:
                raise ValueError(f"it still has {count / 1e6:,.0f}M parameters")
            yield _randomised(head, config)
        except Exception as error:
            yield error


def _randomised(head: str, config: Any) -> Any:
    """Builds a model with random norms and biases, since their initial values would hide differences.

    A model with a softcap gets eager attention, because SDPA drops it.
    """
    torch.manual_seed(0)
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None) is not None
    options = {"attn_implementation": "eager"} if capped else {}
    model = HEADS[head][0].from_config(config, dtype=torch.float32, **options)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 and re.search("norm|ln|bias", name, re.IGNORECASE):
                parameter += 0.3 * torch.randn_like(parameter)
            elif parameter.is_floating_point() and not parameter.any():  # which would stop all gradients before it
                parameter.normal_(std=0.1)
    return model.train()


def _shrunk(default: Any, changes: dict[str, Any], is_decoder: bool, fill_unset: bool) -> dict[str, Any]:
    """Returns the config's fields with tiny sizes. `fill_unset` also sets those that the default leaves as None."""
    fields = {}
    for field in dataclasses.fields(default):
        name, value = field.name, vars(default).get(field.name)
        size = next(
            (size for rules in (changes, _SIZES) for key, size in rules.items() if re.fullmatch(key, name)), None
        )
        if isinstance(value, transformers.PreTrainedConfig):
            fields[name] = type(value)(**_shrunk(value, changes, False, fill_unset))
        elif name == "is_decoder":
            fields[name] = is_decoder or value
        elif re.search("token_(id|index)$", name) and isinstance(value, int | list):
            fields[name] = value if isinstance(value, int) and value < 3 else 1 if "pad" in name else 2
        elif size is not None and (type(value) in (int, float) or (fill_unset and value is None)):
            fields[name] = size if value is None else type(value)(size)
        elif isinstance(value, list | tuple) and len(value) == getattr(default, "num_hidden_layers", None):
            # So that each kind of layer is met.
            kinds = [each for at, each in enumerate(value) if each not in value[:at]]
            fields[name] = [kinds[at % len(kinds)] if size is None else size for at in range(changes[_LAYERS])]
    return fields

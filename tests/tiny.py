"""Tiny language models with randomised norms and biases, and comparisons between two of them."""

import copy

import pytest
import tokenizers
import torch
import transformers
from support import DEVICE

import megawatt

LISTED = ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gpt2"]
SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "vocab_size": 61,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
SMALL = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 1}
PYTORCHS_CHECKPOINT = {"preserve_rng_state": True}  # with any such option, a layer is not its own checkpoint
CALLS = 4  # launch plans are recorded on later calls
# The real tokens of three rows, by the side of their padding.
RIGHT, LEFT, BOTH = [(0, 9), (0, 2), (0, 4)], [(0, 9), (7, 9), (6, 9)], [(0, 7), (5, 9), (3, 5)]
WORDS = ["pad", "start", "end", *(f"w{at}" for at in range(3, SIZES["vocab_size"]))]
EXTRAS = {
    "mistral": {"sliding_window": 5},
    "gemma2": {
        "sliding_window": 5,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 9,
    },
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
}
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
GROUPED = ROUTED | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
LATENT = {"qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 16, "kv_lora_rank": 16, "q_lora_rank": 16}
MOE_FAMILIES = {
    "qwen3_moe": ROUTED | {"num_experts": 4, "norm_topk_prob": True},
    "qwen2_moe": ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 24},
    "mixtral": {"num_local_experts": 3, "intermediate_size": 24},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 24, "swiglu_limit": 1.0},
    "deepseek_v3": GROUPED | LATENT | {"head_dim": 8},
    "glm4_moe": GROUPED,
}
# Every recurrence has 4 heads with a state of 16 by 16, so that all share their kernels.
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
SHARED_EXPERT = ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 24}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_n_groups": 2, "mamba_chunk_size": 4}
RECURRENT_FAMILIES = {
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | SHARED_EXPERT,
    "qwen3_next": DELTA | SHARED_EXPERT,
    "olmo_hybrid": DELTA,
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "full_attention"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 16,
        "n_groups": 2,
        "chunk_size": 4,
    },
    "granitemoehybrid": MAMBA
    | {"layer_types": ["linear_attention", "full_attention"], "num_local_experts": 0, "shared_intermediate_size": 48},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64, "mamba_rms_norm": True, "num_hidden_layers": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
}


def build(family="llama", dtype=torch.float32, **changes):
    config = transformers.AutoConfig.for_model(family, **SIZES | EXTRAS.get(family, {}) | changes)
    torch.manual_seed(0)
    # transformers' SDPA function drops Gemma2's softcap.
    options = {"attn_implementation": "eager"} if family == "gemma2" else {}
    model = transformers.AutoModelForCausalLM.from_config(config, **options)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.3 * torch.randn_like(parameter)
    return model.to(DEVICE, dtype).train()


def twins(family="llama", dtype=torch.float32, **changes):
    """Returns (stock, optimized)."""
    stock = build(family, dtype, **changes)
    return stock, megawatt.optimize(copy.deepcopy(stock))


def moe_twins(family="qwen3_moe", **changes):
    return twins(family, **SMALL | MOE_FAMILIES[family] | changes)


def recurrent_twins(family="qwen3_5_text", **changes):
    return twins(family, **RECURRENT_FAMILIES[family] | changes)


def with_adapters(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "pad"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="pad", bos_token="start", eos_token="end"
    )


def tokens(rows=2, length=11, seed=0):
    return torch.randint(3, SIZES["vocab_size"], (rows, length), generator=torch.Generator().manual_seed(seed)).to(
        DEVICE
    )


def batch(rows=2, length=11, seed=0):
    ids = tokens(rows, length, seed)
    return {"input_ids": ids, "labels": ids.clone()}


def padded(ranges=RIGHT, length=9, seed=0):
    ids, positions = tokens(len(ranges), length, seed), torch.arange(length, device=DEVICE)
    mask = torch.stack([(positions >= start) & (positions < stop) for start, stop in ranges])
    inputs = {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
    return inputs | {"use_cache": False}


def node_names(x):
    """Returns the name of each node of autograd behind a tensor."""
    seen, queue = set(), [x.grad_fn]
    while queue:
        if (node := queue.pop()) is not None and node not in seen:
            seen.add(node)
            queue += [earlier for earlier, _ in node.next_functions]
    return [node.name() for node in seen]


def assert_near(ours, theirs, tolerance=2e-5):
    assert ours.shape == theirs.shape
    assert ours.dtype == theirs.dtype
    assert (ours.double() - theirs.double()).norm() <= tolerance * theirs.double().norm() + 1e-7


def assert_same_gradients(ours, stock, tolerance=1e-4):
    for (name, a), b in zip(ours.named_parameters(), stock.parameters(), strict=True):
        assert (a.grad is None) == (b.grad is None), name
        if b.grad is not None:
            assert_near(a.grad, b.grad, tolerance)


def assert_same_step(stock, ours, inputs, tolerance=2e-5):
    losses = [model(**inputs).loss for model in (ours, stock)]
    for loss in losses:
        loss.backward()
    assert_near(*losses, tolerance)
    assert_same_gradients(ours, stock, 5 * tolerance)


def assert_same_steps(stock, ours, count=1):
    for seed in range(count):
        stock.zero_grad()
        ours.zero_grad()
        assert_same_step(stock, ours, batch(2, 5, seed))


def assert_ran(model, *ops):
    """Asserts that the named ops ran on our kernels. With no op named, any will do."""
    ran = {op for op, names in megawatt.explain(model).backends.items() if set(names) & {"triton", "cuda"}}
    assert ran
    assert ran >= set(ops)

"""Rollouts as CUDA graphs and on the megakernel, under a trainer's wrappers."""

import pytest
import torch
from decoding import exactly, model_of
from support import has_megakernel
from tiny import tokens
from training.test_rollouts import checkpointed, mixed, with_fused_head

import megawatt

WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_attention_heads": 4}


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 20])
def test_a_rollout_under_a_trainer_s_wrappers_sees_the_last_step_and_keeps_no_cache(rows):
    """With fp32 weights, each graph casts them anew. With bf16 weights, a few rows get the megakernel."""
    dtype = torch.bfloat16 if rows == 2 else torch.float32
    model = checkpointed(mixed(with_fused_head(megawatt.optimize(model_of("llama", dtype, **WIDE)))))
    prompt, allocated = tokens(rows, 5), []
    model.model.norm.weight.data[:] = 1
    model.model.embed_tokens.weight.data[:] = 1e3  # so that the head alone decides each token
    for wanted in (7, 9, 11):
        model.lm_head.weight.data.zero_()[wanted] = 1
        assert (model.generate(prompt, **exactly(8))[:, 5:] == wanted).all()
        allocated.append(torch.cuda.memory_allocated())
    assert allocated[1] == allocated[2]
    assert megawatt.explain(model).backends["decode"] == ["cuda" if has_megakernel() and rows == 2 else "triton"]

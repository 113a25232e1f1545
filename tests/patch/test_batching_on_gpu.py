"""`generate_batch` on the kernels, with its graphs captured in the manager's thread."""

import copy

import pytest
import torch
from stepping import VOCAB_SIZE, build, sized
from support import has_megakernel
from transformers import ContinuousBatchingConfig, GenerationConfig

import megawatt
from megawatt.measure.accuracy import OUTPUT_FACTOR

pytestmark = pytest.mark.gpu
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 64}


@torch.no_grad()
def test_requests_that_end_one_by_one_pass_from_graphs_to_the_megakernel():
    stock = build("qwen3_moe", torch.bfloat16, sized(128, 96, 4, 2, 64, num_hidden_layers=1) | EXPERTS)
    ours, wide = megawatt.optimize(copy.deepcopy(stock)), copy.deepcopy(stock).float()
    wide.set_experts_implementation("eager")
    generation, config = GenerationConfig(eos_token_id=-1), ContinuousBatchingConfig(max_batch_tokens=500)
    with ours.continuous_batching_context_manager(generation, continuous_batching_config=config) as manager:
        for index in range(24):
            manager.add_request(torch.randint(VOCAB_SIZE, (1 + 9 * index,)).tolist(), max_new_tokens=8 + index // 4)
        results = [manager.get_result(timeout=300) for _ in range(24)]
    for result in results:
        assert result.error is None
        text, first = torch.tensor([result.prompt_ids + result.generated_tokens]).cuda(), len(result.prompt_ids)
        plain, exact = (model(text[:, :-1]).logits[0, first - 1 :] for model in (stock, wide))
        shortfall = exact.amax(1) - exact.gather(1, text[0, first:, None])[:, 0]
        assert shortfall.max() <= 2 * OUTPUT_FACTOR * (plain - exact).abs().max()  # either logit may be off
    report = megawatt.explain(ours)
    assert report.backends["decode"] == ["cuda"] * has_megakernel() + ["triton"]
    assert not report.fallbacks

import pytest
import torch
import triton

import megawatt
from megawatt.harness import models
from megawatt.harness.training import Trainer

pytestmark = pytest.mark.gpu


def loss_curve(dtype, optimized, steps=200, precision=None):
    model = models.llama(models.SMOLLM2_135M, "cuda", dtype)
    trainer = Trainer(megawatt.optimize(model, precision=precision) if optimized else model, 3e-4)
    warm_up = torch.optim.lr_scheduler.LinearLR(trainer.optimizer, 0.02, total_iters=50)
    losses = []
    for tokens in models.byte_batches(steps, 4, 500, "cuda"):
        losses.append(trainer.step({"input_ids": tokens, "labels": tokens}))
        warm_up.step()
    return torch.stack(losses)


def test_200_steps_follow_stock_as_closely_as_bf16_follows_fp32():
    exact, stock = loss_curve(torch.float32, False), loss_curve(torch.bfloat16, False)
    with megawatt.use_backend("triton"):
        ours = loss_curve(torch.bfloat16, True)
    ours_off, bf16_off = (ours - stock).abs().mean().item(), (stock - exact).abs().mean().item()
    print(f"loss {stock[0]:.3f} to {stock[-10:].mean():.3f}; ours is {ours_off:.4f} off, and fp32 {bf16_off:.4f}")
    assert stock[-10:].mean() < 0.3 * stock[0]
    assert ours_off <= bf16_off


@pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 9), reason="needs FP8")
def test_after_300_steps_fp8_is_within_a_percent_of_bf16():
    bf16, fp8 = (loss_curve(torch.bfloat16, True, 300, precision)[-20:].mean() for precision in (None, "fp8"))
    print(f"bf16 ends at {bf16:.4f}, and FP8 at {fp8:.4f}")
    assert 0 < abs(fp8 - bf16) < 0.01 * bf16


@pytest.mark.parametrize("padded", [False, True])
def test_new_lengths_stop_compiling(monkeypatch, padded):
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **_: compiled.append(step))
    shape = models.SMOLLM2_135M | {"num_hidden_layers": 2}
    trainer = Trainer(megawatt.optimize(models.llama(shape, "cuda", torch.bfloat16)))
    for step, length in enumerate((torch.randperm(1400)[:100] + 30).tolist()):  # noqa: B007
        tokens = torch.randint(256, (2, length), device="cuda")
        mask = (torch.arange(length, device="cuda") < length - 9 * padded).expand(2, -1)
        loss = trainer.step({"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(~mask, -100)})
    assert loss.isfinite()
    assert [at for at in compiled if at >= 3] == []

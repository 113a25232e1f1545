import gc

import psutil
import pytest
import torch
import transformers
import triton
from support import needs_fp8

import megawatt
from megawatt.harness import models
from megawatt.harness.training import Trainer

pytestmark = pytest.mark.gpu


def smollm2(dtype):
    return models.llama(models.SMOLLM2_135M, "cuda", dtype)


def small_qwen3_5(dtype):
    widths = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 2, "vocab_size": 256}
    shape = models.QWEN3_5_2B_8_LAYERS.shape | widths | {"num_hidden_layers": 4}
    model = models.Architecture("qwen3_5_text", shape | {"linear_num_key_heads": 2, "linear_num_value_heads": 4})
    model = model.build("cuda").to(dtype).train()
    for layer in model.model.layers[:3]:  # as initialised, a state would hardly outlive one token
        layer.linear_attn.A_log.data.copy_(torch.tensor([-6.0, -4.0, -2.0, 0.0]))
    return model


def loss_curve(model, optimized, steps=200):
    trainer = Trainer(megawatt.optimize(model) if optimized else model, 3e-4)
    warm_up = torch.optim.lr_scheduler.LinearLR(trainer.optimizer, 0.02, total_iters=50)
    losses = []
    for tokens in models.byte_batches(steps, 4, 500, "cuda"):
        losses.append(trainer.step({"input_ids": tokens, "labels": tokens}))
        warm_up.step()
    return torch.stack(losses)


def settled_loss(optimized, precision=None):
    """Returns the final loss with clipping and a decaying rate, without which bf16 runs end several percent apart."""
    model = models.llama(models.SMOLLM2_135M, "cuda", torch.bfloat16)
    trainer = Trainer(megawatt.optimize(model, precision=precision) if optimized else model, 1e-4)
    schedule, losses = transformers.get_cosine_schedule_with_warmup(trainer.optimizer, 50, 300), []
    for tokens in models.byte_batches(300, 8, 500, "cuda"):
        losses.append(trainer.backward({"input_ids": tokens, "labels": tokens}))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        trainer.update()
        schedule.step()
    return torch.stack(losses[-20:]).mean()


@pytest.mark.slow
def test_200_steps_follow_stock_as_closely_as_bf16_follows_fp32():
    exact, stock = (loss_curve(smollm2(dtype), False) for dtype in (torch.float32, torch.bfloat16))
    with megawatt.use_backend("triton"):
        ours = loss_curve(smollm2(torch.bfloat16), True)
    ours_off, bf16_off = (ours - stock).abs().mean().item(), (stock - exact).abs().mean().item()
    print(f"loss {stock[0]:.3f} to {stock[-10:].mean():.3f}; ours is {ours_off:.4f} off, and fp32 {bf16_off:.4f}")
    assert stock[-10:].mean() < 0.3 * stock[0]
    assert ours_off <= bf16_off


@pytest.mark.slow
def test_300_steps_of_gated_deltanet_follow_stock_as_closely_as_bf16_follows_fp32():
    exact, stock = (loss_curve(small_qwen3_5(dtype), False, 300) for dtype in (torch.float32, torch.bfloat16))
    ours = loss_curve(model := small_qwen3_5(torch.bfloat16), True, 300)
    ours_off, bf16_off = (ours - stock).abs().mean().item(), (stock - exact).abs().mean().item()
    print(f"loss {stock[0]:.3f} to {stock[-10:].mean():.3f}; ours is {ours_off:.4f} off, and fp32 {bf16_off:.4f}")
    assert "reference" not in megawatt.explain(model).backends["gated_delta_rule"]
    assert stock[-10:].mean() < 0.4 * stock[0]
    assert ours_off <= bf16_off


@needs_fp8
@pytest.mark.slow
def test_after_300_steps_fp8_is_within_a_percent_of_bf16():
    stock, bf16, fp8 = settled_loss(False), settled_loss(True), settled_loss(True, "fp8")
    print(f"stock ends at {stock:.4f}, bf16 at {bf16:.4f}, and FP8 at {fp8:.4f}")
    assert abs(bf16 - stock) < 0.005 * stock  # or the recipe's own noise would decide the rest
    assert 0 < abs(fp8 - bf16) < 0.01 * bf16


@pytest.mark.parametrize("padded", [False, True])
def test_new_lengths_stop_compiling(monkeypatch, padded):
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **_: compiled.append(step))
    trainer = small_trainer()
    for step, length in enumerate((torch.randperm(1400)[:100] + 30).tolist()):  # noqa: B007
        tokens = torch.randint(256, (2, length), device="cuda")
        mask = (torch.arange(length, device="cuda") < length - 9 * padded).expand(2, -1)
        loss = trainer.step({"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(~mask, -100)})
    assert loss.isfinite()
    assert [at for at in compiled if at >= 3] == []


def small_trainer():
    shape = models.SMOLLM2_135M | {"num_hidden_layers": 2}
    return Trainer(megawatt.optimize(models.llama(shape, "cuda", torch.bfloat16)))


def random_batch(rows, length):
    tokens = torch.randint(256, (rows, length), device="cuda")
    return {"input_ids": tokens, "labels": tokens}


@pytest.mark.slow
def test_2000_steps_of_varying_length_keep_memory_flat():
    trainer, process, marks = small_trainer(), psutil.Process(), []
    for step, length in enumerate(torch.randint(4, 100, (2000,)).mul(8).tolist(), 1):
        trainer.step(random_batch(2, length))
        if step % 500 == 0:
            marks.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), process.memory_info().rss))
    assert all(last <= 1.05 * early for early, last in zip(marks[1], marks[-1], strict=True)), marks


def test_training_goes_on_after_running_out_of_memory():
    trainer, small = small_trainer(), random_batch(2, 256)
    expected = [trainer.backward(small) for _ in range(5)][-1]
    held, whole = torch.cuda.memory_allocated(), torch.cuda.get_device_properties(0).total_memory
    try:
        for room in (64 << 20, 256 << 20, 768 << 20):  # so that it fails in a layer, and in the loss
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / whole)
            with pytest.raises(torch.OutOfMemoryError):
                trainer.backward(random_batch(16, 2048))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.equal(trainer.backward(small), expected)
    gc.collect()
    assert torch.cuda.memory_allocated() <= held + (8 << 20)


def test_a_step_stays_on_a_side_stream():
    trainer, side = small_trainer(), torch.cuda.Stream()
    first, second = random_batch(2, 256), random_batch(2, 256)
    expected = [trainer.backward(second) for _ in range(5)][-1]
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)  # a kernel that strayed onto this stream would run too late
    with torch.cuda.stream(side):
        found = [trainer.backward(batch).item() for batch in (first, second)]
    assert found[1] == expected.item()

"""A script for torchrun. FSDP1 or DeepSpeed trains a model stock and optimized, on different data for each rank."""

import contextlib
import functools
import os
import sys

import own_models
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import DEVICE
from tiny import assert_near, batch, build, tokens
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy

import megawatt

RATE = 0.05
LONG = 6  # steps, in which a layer that is traced anew for each would give up
STOCK_LINEAR = F.linear


def llama():
    return build(num_hidden_layers=1, tie_word_embeddings=True)


def checkpointed_llama():
    (model := llama()).gradient_checkpointing_enable({"use_reentrant": False})
    return model


def gpt():
    return own_models.ready(own_models.NanoGpt)


def loss_of(model, make, step):
    rank = dist.get_rank()
    if make is gpt:
        ids = tokens(1, 9 + rank, 10 * step + rank)
        return model(ids[:, :-1], ids[:, 1:])[1]
    return model(**batch(1, 9 + rank, 10 * step + rank), use_cache=False).loss


def joined(tensors):
    return torch.cat([x.detach().flatten().float() for x in tensors])


class Fsdp1:
    def __init__(self, model, units=("LlamaDecoderLayer", "NanoBlock"), bf16=False, **options):
        self.model = FullyShardedDataParallel(
            model,
            auto_wrap_policy=functools.partial(lambda_auto_wrap_policy, lambda_fn=lambda x: type(x).__name__ in units),
            mixed_precision=MixedPrecision(torch.bfloat16, torch.float32) if bf16 else None,
            device_id=next(model.parameters()).device,
            **options,
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), RATE)

    def step(self, loss):
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def gathered(self):
        return FullyShardedDataParallel.summon_full_params(self.model)

    def weights(self):
        state = self.model.state_dict()
        with self.gathered():
            summoned = {name: x.clone() for name, x in self.model.named_parameters()}
        assert all(torch.equal(x, state[name]) for name, x in summoned.items())
        return joined(summoned.values())


class Zero:
    def __init__(self, model, stage, bf16=False, **options):
        buckets = {"reduce_bucket_size": 4096, "allgather_bucket_size": 4096, "stage3_prefetch_bucket_size": 0}
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_allow_untested_optimizer": True,
            "bf16": {"enabled": bf16},
            # By default, stage 3 would keep weights as small as these whole.
            "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **buckets, **options},
        }
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        self.model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def step(self, loss):
        self.model.backward(loss)
        self.model.step()

    def gathered(self):
        return deepspeed.zero.GatheredParameters(list(self.model.parameters()))

    def weights(self):
        with self.gathered():
            return joined(self.model.parameters())


def train(kind, make, optimized, steps, options):
    """Returns the losses, the change of the weights and the engine. `optimized` is "before" or "after" the engine."""
    F.linear = STOCK_LINEAR  # which ZeRO-3 rebinds for good
    engine = kind(megawatt.optimize(make()) if optimized == "before" else make(), **options)
    if optimized == "after":
        megawatt.optimize(engine.model)
    start, losses = engine.weights(), []
    for step in range(steps):
        losses.append(loss := loss_of(engine.model, make, step))
        engine.step(loss)
    return joined(losses), engine.weights() - start, engine


def compare(kind, make, optimized, steps, **options):
    """Returns the optimized engine and the stock one, once their results have agreed."""
    with megawatt.use_backend("triton"):
        *found, engine = train(kind, make, optimized, steps, options)
    *expected, stock = train(kind, make, None, steps, options)
    for pair in zip(found, expected, strict=True):
        assert_near(*pair, 5e-2 if options.get("bf16") else own_models.TOLERANCE)
    case = f"{kind.__name__} {options}, {make.__name__} optimized {optimized}"
    print(f"{case}: the same on rank {dist.get_rank()}\n", end="", flush=True)
    return engine, stock


def assert_all_fused(engine, make, min_share=1):
    report = megawatt.explain(engine.model)
    layers = {"layer_norm", "mlp"} if make is gpt else {"add_rms_norm", "rope", "gated_mlp"}
    assert {"attention", "qkv", "linear_cross_entropy", *layers} <= set(report.backends), report
    assert report.share >= min_share, report
    assert not [why for why in report.fallbacks.values() if "without a graph" not in why], report


def assert_same_text(engines, gathers):
    texts = []
    for engine in engines:
        engine.model.eval()
        with engine.gathered() if gathers else contextlib.nullcontext(), megawatt.use_backend("triton"):
            texts.append(engine.model.module.generate(tokens(1, 4), min_new_tokens=3, max_new_tokens=3))
    assert torch.equal(*texts)


def assert_verify_refuses(engine):
    with pytest.raises(ValueError, match="before FSDP1 or ZeRO-3 shards"):
        megawatt.verify(engine.model, **batch())


def fsdp1():
    for make, optimized, steps, options in (
        (llama, "before", LONG, {}),
        (llama, "after", LONG, {"use_orig_params": True}),
        (llama, "after", 2, {"units": ()}),
        (checkpointed_llama, "before", 2, {"bf16": True, "use_orig_params": True}),
        (gpt, "before", 2, {"units": (), "use_orig_params": True}),
    ):
        assert_all_fused(compare(Fsdp1, make, optimized, steps, **options)[0], make)

    engine, _ = compare(Fsdp1, gpt, "after", 2)
    assert_all_fused(engine, gpt, min_share=0.9)  # the head is outside the traced layers
    assert "sharded by FSDP1" in megawatt.explain(engine.model).skipped["_fsdp_wrapped_module"]

    engines = compare(Fsdp1, llama, "before", 1, use_orig_params=True)
    assert_same_text(engines, gathers=True)
    assert "generated, since its part model.layers.0 is sharded by FSDP1" in str(megawatt.explain(engines[0].model))
    assert_verify_refuses(engines[0])


def zero():
    for make, optimized, options in (
        (llama, "before", {"stage": 1}),
        (gpt, "after", {"stage": 1}),
        (checkpointed_llama, "after", {"stage": 2}),
        (gpt, "before", {"stage": 2}),
    ):
        assert_all_fused(compare(Zero, make, optimized, 3, **options)[0], make)

    for make, optimized, options in (
        (gpt, "after", {}),
        (gpt, "before", {"memory_efficient_linear": False}),
        (llama, "after", {"memory_efficient_linear": False}),
        (llama, "before", {}),
    ):
        engines = compare(Zero, make, optimized, 3, stage=3, **options)
        report = megawatt.explain(engines[0].model)
        assert "attention" in report.backends, report
        assert report.share == 0, report
        assert all("ZeRO-3" in why for why in (*report.skipped.values(), *report.fallbacks.values())), report
        assert "ZeRO-3" in report.stock["module.lm_head"], report
    assert_same_text(engines, gathers=False)
    assert_verify_refuses(engines[0])


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    if sys.argv[1] == "zero":
        import deepspeed

        deepspeed.ops.__compatible_ops__ = {}  # or on a CPU it would compile collectives of its own
    {"fsdp1": fsdp1, "zero": zero}[sys.argv[1]]()
    dist.destroy_process_group()
    os._exit(0)  # a thread of gloo's that drops a tensor while Python shuts down would abort the process

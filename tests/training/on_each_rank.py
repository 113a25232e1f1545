"""A script for torchrun. Each engine trains a model stock and optimized, on different data for each rank."""

import contextlib
import os
from pathlib import Path

import own_models
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers.distributed
from support import DEVICE
from tiny import assert_near, batch, build
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import megawatt

SHAPE = {"num_hidden_layers": 1, "num_key_value_heads": 2, "tie_word_embeddings": True}
EXPERTS = SHAPE | {"family": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def ddp(model, mesh):
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def fsdp(model, mesh, **options):
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh, **options)
    return model


def fsdp_in_bf16_with_checkpoints(model, mesh):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return fsdp(model, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))


def tensor_parallel(model, mesh):
    plan = {name: ColwiseParallel() for name in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")}
    plan |= {name: RowwiseParallel() for name in ("o_proj", "down_proj")}
    for part in (part for layer in model.model.layers for part in (layer.self_attn, layer.mlp)):
        parallelize_module(part, mesh, {name: style for name, style in plan.items() if hasattr(part, name)})
    return model


def fsdp_with_experts(model, mesh):
    return fsdp(model, mesh)


def expert_parallel(_, mesh):
    """transformers shards a model only as it loads it."""
    folder = Path(os.environ["MEGAWATT_CACHE_DIR"], "experts")
    build(**EXPERTS).save_pretrained(folder)
    dist.barrier()
    config = transformers.distributed.DistributedConfig(tp_size=mesh.size(), enable_expert_parallel=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config).train()
    return model if mesh.size() > 1 else model.to(DEVICE)  # one rank gets no sharding, and no device


def whole(x):
    return x.full_tensor() if hasattr(x, "full_tensor") else x


WITH_ONE_BATCH = (tensor_parallel, expert_parallel)


def train(engine, mesh, optimized, steps):
    """Trains a model. `optimized` says whether `optimize` comes before or after the engine."""
    has_experts = engine in (fsdp_with_experts, expert_parallel)
    model = build(**EXPERTS if has_experts else SHAPE)
    wrapped = engine(megawatt.optimize(model) if optimized == "before" else model, mesh)
    wrapped = megawatt.optimize(wrapped) if optimized == "after" else wrapped
    model = wrapped if engine is expert_parallel else model
    optimizer, figures, start = torch.optim.SGD(model.parameters(), 0.05, foreach=False), [], weights_of(model)
    for step in range(steps):
        rank = dist.get_rank() * (engine not in WITH_ONE_BATCH)
        accumulates = step % 2 == 0
        with wrapped.no_sync() if accumulates and engine is ddp else contextlib.nullcontext():
            loss = wrapped(**batch(1, 9 + rank, seed=10 * step + rank), use_cache=False).loss
            loss.backward()
        figures += loss.detach(), torch.stack([whole(p.grad).norm() for p in model.parameters()]).norm()
        if not accumulates:
            optimizer.step()
            optimizer.zero_grad()
    return torch.stack(figures), weights_of(model) - start, megawatt.explain(model)


def train_own(engine, mesh, optimized):
    """Trains a model that was written by hand, under autocast, with its loss in the loop."""
    model = own_models.ready(own_models.MetaLlama)
    model = megawatt.optimize(model) if optimized else model
    for part in (*model.layers, model) if engine is fsdp else ():
        fully_shard(part, mesh=mesh, reshard_after_forward=True)
    wrapped = ddp(model, mesh) if engine is ddp else model
    optimizer, start = torch.optim.SGD(model.parameters(), 0.05, foreach=False), weights_of(model)
    for step in range(4):
        torch.manual_seed(10 * step + dist.get_rank())
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = F.cross_entropy(wrapped(own_models.ids()).transpose(1, 2), own_models.ids())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model) - start, own_models.ops_of(model)


def weights_of(model):
    state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    return torch.cat([x.flatten() for x in state.values()])


if __name__ == "__main__":
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    runs = (
        (ddp, "before", 6, 1e-4),
        (fsdp, "before", 6, 1e-4),
        (fsdp, "after", 2, 1e-4),
        (fsdp_in_bf16_with_checkpoints, "before", 2, 5e-2),
        (tensor_parallel, "before", 2, 1e-4),
        (tensor_parallel, "after", 2, 1e-4),
        (fsdp_with_experts, "before", 2, 1e-4),
        (expert_parallel, "after", 2, 1e-4),
    )
    for engine, optimized, steps, tolerance in runs:
        with megawatt.use_backend("triton"):
            *found, report = train(engine, mesh, optimized, steps)
        for ours, stock in zip(found, train(engine, mesh, None, steps), strict=False):
            assert_near(ours, stock, tolerance)
        assert {"attention", "rms_norm", "linear_cross_entropy"} <= set(report.backends), report
        assert ("moe" in report.backends) == ("expert" in engine.__name__), report
        is_sharded = engine is tensor_parallel or (engine is expert_parallel and mesh.size() > 1)
        assert bool(report.skipped or report.fallbacks) == is_sharded, report
        print(f"{engine.__name__}, optimized {optimized}: the same on rank {dist.get_rank()}\n", end="", flush=True)
    for engine in (ddp, fsdp):
        with megawatt.use_backend("triton"):
            change, ops = train_own(engine, mesh, True)
        assert_near(change, train_own(engine, mesh, False)[0], 5e-2)
        assert {"attention", "rope", "gated_mlp", "linear_cross_entropy"} <= ops, ops
        print(f"{engine.__name__}, by hand: the same on rank {dist.get_rank()}\n", end="", flush=True)
    dist.destroy_process_group()
    os._exit(0)  # a thread of gloo's that drops a tensor while Python shuts down would abort the process

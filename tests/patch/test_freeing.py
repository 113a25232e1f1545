"""What stock frees is freed after optimize too."""

import gc
import weakref

import accelerate
import peft
import pytest
import torch
from denoisers import FAMILIES, twins, unet
from tiny import assert_ran, batch, build, tokens

import megawatt


def assert_freed(references):
    gc.collect()
    assert references
    assert [reference() for reference in references if reference() is not None] == []


@torch.no_grad()
def test_offloading_frees_the_weights_that_a_graph_read():
    ours, (args, kwargs) = twins(unet)[1], FAMILIES["sd15"][1]()
    ours(*args, **kwargs)
    assert ours.forward.graphs
    weights = list(map(weakref.ref, ours.parameters()))
    accelerate.cpu_offload(ours, args[0].device)
    ours(*args, **kwargs)
    assert_freed(weights)


@torch.no_grad()
def test_an_unloaded_adapter_is_freed():
    ours, (args, kwargs) = twins(unet)[1], FAMILIES["sd15"][1]()
    ours(*args, **kwargs)
    ours.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q"]))
    ours(*args, **kwargs)
    weights = [weakref.ref(x) for name, x in ours.named_parameters() if "lora" in name]
    ours.unload_lora()
    ours(*args, **kwargs)
    assert_freed(weights)


@pytest.mark.usefixtures("triton_forced")
@pytest.mark.parametrize("pack", [lambda out: out, lambda out: (out, None)])
def test_activations_that_a_hook_leaves_on_its_module_cost_no_trace_and_are_freed(pack):
    ours, outputs = megawatt.optimize(build(num_hidden_layers=1)), []
    layer = ours.model.layers[0]

    def keep(module, _, out):
        module.kept = pack(out)
        outputs.append(weakref.ref(out))

    layer.register_forward_hook(keep)
    for _ in range(5):
        ours(tokens(1, 4))
    assert_ran(ours, "gated_mlp")
    assert [len(entries) for entries in layer.forward.traces.entries.values()] == [2]  # before and after its first
    assert_freed(outputs[:-1])


@pytest.mark.usefixtures("triton_forced")
def test_a_loss_that_is_kept_after_its_backward_holds_no_gradient_of_the_head():
    def count_of_head_sized():
        gc.collect()
        return sum(type(x) is torch.Tensor and x.shape == (977, 32) for x in gc.get_objects())

    ours, losses, counts = megawatt.optimize(build(num_hidden_layers=1, vocab_size=977), only="loss"), [], []
    for _ in range(3):
        out = ours(**batch(1, 4))
        losses.append(out.loss + out.logits.logsumexp(-1).square().mean())
        losses[-1].backward()
        ours.zero_grad()
        del out
        counts.append(count_of_head_sized())
    assert_ran(ours, "linear_cross_entropy")
    assert counts == counts[:1] * 3

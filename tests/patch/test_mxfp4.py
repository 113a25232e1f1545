"""A checkpoint with MXFP4 experts stays in 4 bits, and gives the results of transformers' expanded copy."""

import copy

import peft
import pytest
import safetensors.torch
import torch
import transformers
from mxfp4_checkpoint import EXPERTS, SHAPE, packed, write_checkpoint
from support import DEVICE
from tiny import assert_near, assert_same_gradients, batch, build, tokens
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import megawatt
from megawatt.patch import floor
from megawatt.patch.integrations.quantized import mxfp4
from megawatt.patch.integrations.quantized.mxfp4 import Mxfp4Weight

pytestmark = pytest.mark.usefixtures("triton_forced")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("gpt_oss"))


def load(folder, config):
    options = {"quantization_config": config, "dtype": torch.float32, "device_map": DEVICE}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def twins(folder):
    return load(folder, transformers.Mxfp4Config(dequantize=True)).float(), load(folder, megawatt.mxfp4_config())


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_every_value_and_scale_is_expanded_as_transformers_does(backend):
    blocks, scales = (x.to(DEVICE) for x in packed((2, 96, 50), 3, 253))
    with megawatt.use_backend(backend):
        assert torch.equal(Mxfp4Weight(blocks, scales, torch.bfloat16) * 1, convert_moe_packed_tensors(blocks, scales))


@pytest.mark.smoke
@pytest.mark.parametrize("optimized", [True, False])
def test_adapters_train_on_it(checkpoint, optimized):
    models, saved = [], []
    for model in twins(checkpoint):
        torch.manual_seed(0)
        names = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=names, init_lora_weights=False)
        models.append(peft.get_peft_model(model, config).train())
    stock, ours = models[0], megawatt.optimize(models[1]) if optimized else models[1]
    stock(**batch(2, 5)).loss.backward()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ours(**batch(2, 5)).loss.backward()
    assert_same_gradients(ours, stock)
    if optimized:
        assert {"moe", "dequantize"} <= megawatt.explain(ours).backends.keys()
        assert max(x.numel() for x in saved) < 3 * 32 * 64  # the smaller weight


@pytest.mark.parametrize("adapted", [False, True])
def test_few_tokens_read_the_packed_experts(checkpoint, adapted, monkeypatch):
    monkeypatch.setattr(floor, "is_on", lambda x: True)  # as on a GPU, where a small call would run stock code
    models = list(twins(checkpoint))
    for at in range(2 * adapted):
        torch.manual_seed(0)
        names = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(r=2, target_modules=[], target_parameters=names, init_lora_weights=False)
        models[at] = peft.get_peft_model(models[at], config).eval()
    stock, ours = models[0], megawatt.optimize(models[1])
    monkeypatch.setattr(mxfp4, "dequantize", None)
    with torch.no_grad():
        for ids in (*(tokens(1, 1, seed) for seed in range(4)), tokens(2, 5)):  # the fourth replays a launch plan
            assert_near(*(model(ids, use_cache=False).logits for model in (ours, stock)), 1e-4)
    assert megawatt.explain(ours).backends["quantized_linear"] == ["triton"]


def test_it_generates_and_can_be_copied_and_cast(checkpoint):
    stock, ours = twins(checkpoint)
    ours = megawatt.optimize(copy.deepcopy(ours))
    ours.model.layers.double().float()
    assert type(ours.get_submodule(EXPERTS).down_proj) is Mxfp4Weight
    found, expected = (x.generate(tokens(1, 3), max_new_tokens=4, do_sample=False) for x in (ours, stock))
    assert torch.equal(found, expected)
    assert megawatt.explain(ours).share == 1


def test_it_is_saved_as_it_came(checkpoint, tmp_path):
    ours = megawatt.optimize(load(checkpoint, megawatt.mxfp4_config()))
    ours.save_pretrained(tmp_path)
    before, after = (safetensors.torch.load_file(folder / "model.safetensors") for folder in (checkpoint, tmp_path))
    torch.testing.assert_close(after, before, atol=0, rtol=0)
    assert_near(ours(tokens()).logits, twins(tmp_path)[0](tokens()).logits, 1e-4)


def test_what_it_cannot_do_is_a_clear_error(checkpoint, tmp_path):
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    with pytest.raises(RuntimeError, match="neither trained nor merged"):
        peft.get_peft_model(load(checkpoint, megawatt.mxfp4_config()), config).merge_and_unload()
    build("gpt_oss", **SHAPE).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="whose experts are in MXFP4"):
        load(tmp_path, megawatt.mxfp4_config())
    (tmp_path / "config.json").write_bytes((checkpoint / "config.json").read_bytes())
    with pytest.raises(ValueError, match="has no experts stored as"):
        load(tmp_path, megawatt.mxfp4_config())

"""The megakernel, forced, against the stock model."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sanitizer import assert_clean
from stepping import assert_accurate, build, drafted_logits, left_padded, prefilled, sized, stepped_logits
from support import has_megakernel, randn

import megawatt
from megawatt.engines.decode import int8
from megawatt.engines.decode.megakernel import build as megakernel_build
from megawatt.harness import models
from megawatt.harness.training import Trainer
from megawatt.runtime.device import is_hopper

pytestmark = pytest.mark.gpu
BF16, FP16 = torch.bfloat16, torch.float16
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
WINDOWED = {"sliding_window": 500, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = {"num_hidden_layers": 4, "layer_types": 2 * WINDOWED["layer_types"], "num_kv_shared_layers": 2}
GEMMA4 |= {"global_head_dim": 512, "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 1001}
GRANITE = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "attention_multiplier": 1 / 64}
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 256, "norm_topk_prob": True}
EXPERTS_OF_768 = EXPERTS | {"moe_intermediate_size": 768}
DELTA = {
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "layer_types": ["linear_attention", "full_attention"],
}
NEXT = DELTA | EXPERTS | {"linear_num_value_heads": 32, "num_experts": 512, "num_experts_per_tok": 10}
GPT_OSS = WINDOWED | {"sliding_window": 128, "num_local_experts": 8}
CASES = {
    "llama 3": ("llama", BF16, 1, sized(2048, 8192, 32, 8, 64, rope_parameters=LLAMA3, tie_word_embeddings=True)),
    "8B layers": ("llama", BF16, 8, sized(4096, 14336, 32, 8, 128, num_hidden_layers=1)),
    "smollm2": ("llama", FP16, 3, sized(576, 1536, 9, 3, 64, tie_word_embeddings=True)),
    "mistral": ("mistral", BF16, 2, sized(256, 704, 8, 1, 96, sliding_window=500)),
    "qwen2": ("qwen2", FP16, 5, sized(896, 4864, 14, 2, 64)),
    "qwen3": ("qwen3", BF16, 16, sized(1024, 3072, 16, 8, 128)),
    "more groups than blocks": ("llama", BF16, 7, sized(64, 96, 32, 32, 16, mlp_bias=True)),
    "gemma2": ("gemma2", BF16, 2, sized(2304, 2304, 8, 4, 256, query_pre_attn_scalar=256) | WINDOWED),
    "gemma3": ("gemma3_text", BF16, 2, sized(1152, 6912, 4, 1, 256) | WINDOWED),
    "gemma4": ("gemma4_text", BF16, 2, sized(1536, 3072, 8, 1, 256) | WINDOWED | GEMMA4),
    "phi3": ("phi3", BF16, 2, sized(3072, 2048, 24, 8, 128, partial_rotary_factor=0.75, sliding_window=500)),
    "glm4": ("glm4", BF16, 2, sized(1024, 2048, 32, 2, 128)),
    "granite": ("granite", BF16, 2, sized(1024, 2048, 16, 4, 64) | GRANITE),
    "olmo": ("olmo", BF16, 2, sized(1024, 2048, 8, 8, 128, clip_qkv=2.0)),
    "olmo3": ("olmo3", BF16, 2, sized(1024, 2048, 8, 8, 128) | WINDOWED),
    "gpt2": ("gpt2", FP16, 3, sized(768, 3072, 12, 12, 64)),
    "gpt_neox": ("gpt_neox", FP16, 2, sized(1280, 5120, 16, 16, 80)),
    "qwen3_moe": ("qwen3_moe", BF16, 2, sized(1024, 96, 32, 4, 128) | EXPERTS),
    "qwen3_moe, 10 rows": ("qwen3_moe", BF16, 10, sized(2048, 96, 32, 4, 128, num_hidden_layers=1) | EXPERTS_OF_768),
    "mixtral": ("mixtral", BF16, 8, sized(1024, 3584, 8, 2, 128)),
    "gpt_oss": ("gpt_oss", BF16, 2, sized(1440, 1440, 64, 8, 64) | GPT_OSS),
    "qwen3_5": ("qwen3_5_text", BF16, 2, sized(2048, 2048, 8, 2, 256) | DELTA),
    "qwen3_next": ("qwen3_next", BF16, 3, sized(1024, 96, 16, 2, 256) | NEXT | {"moe_intermediate_size": 64}),
}


@pytest.fixture(autouse=True)
def _forced():
    if not has_megakernel():
        pytest.skip("needs an NVIDIA GPU")
    with megawatt.use_backend("cuda"), torch.no_grad():
        yield


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_each_of_1000_steps_meets_the_accuracy_rule(case):
    family, dtype, batch, sizes = CASES[case]
    batch = batch if is_hopper(randn(1)) else min(batch, 4)  # more may not fit in shared memory
    model, (ids, mask) = build(family, dtype, sizes), left_padded(batch, 1030, "cuda")
    assert_accurate(stepped_logits(megawatt.Decoder(model), ids, mask, 30), model, ids, mask)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_each_position_of_200_drafts_meets_the_accuracy_rule(case):
    family, dtype, _, sizes = CASES[case]
    model, (ids, mask) = build(family, dtype, sizes), left_padded(1, 750, "cuda")
    drafts = [(8, 0), (1, 7), (1, 0), (3, 2), (5, 3)] * 40
    assert_accurate(drafted_logits(prefilled(model, ids[:, :30]), ids, drafts), model, ids, mask)


@pytest.mark.parametrize("case", ["llama 3", "qwen2", "smollm2"])
@pytest.mark.slow
def test_int8_is_the_model_with_its_weights_rounded(case):
    family, dtype, batch, sizes = CASES[case]
    model, (ids, mask) = build(family, dtype, sizes), left_padded(batch, 30, "cuda")
    decoder = megawatt.Decoder(model, precision="int8")
    for _ in range(4):
        found, rounded = stepped_logits(decoder, ids, mask, 29)[:, 0], copy.deepcopy(model).double()
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        cache = rounded(ids[:, :29], mask[:, :29], positions[:, :29]).past_key_values
        for layer in rounded.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight = torch.nn.Parameter(int8.fake_quantize(layer.weight).double())
        exact = rounded(ids[:, 29:], mask, positions[:, 29:], cache).logits[:, 0]
        assert (found - exact).norm() < (0.02 if dtype == BF16 else 0.003) * exact.norm()
        model.model.layers[0].mlp.down_proj.weight.data.neg_()  # which leaves no trace, as a merge does


@pytest.mark.slow
def test_a_trained_model_gives_the_stock_text_to_each_of_two_threads():
    model = models.llama(models.TINY | {"hidden_size": 128}, "cuda", torch.float32)
    trainer, batches = Trainer(model, 3e-3), models.byte_batches(150, 32, 128, "cuda")
    with torch.enable_grad():
        losses = [trainer.step({"input_ids": rows, "labels": rows}) for rows in batches]
    assert losses[-1] < 0.5 * losses[0]
    prompts, options = batches[0, :4, None, :40], {"max_new_tokens": 48, "min_new_tokens": 48}
    expected = [model.half().eval().generate(prompt, **options).tolist() for prompt in prompts]
    megawatt.optimize(model)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda prompt: model.generate(prompt, **options).tolist(), prompts)) == expected
    assert megawatt.explain(model).backends["decode"] == ["cuda"]


def test_it_repeats_bit_for_bit_and_sees_new_weights():
    model, (ids, mask) = build("llama", BF16, CASES["smollm2"][3]), left_padded(2, 700, "cuda")
    decoder = megawatt.Decoder(model)
    first = stepped_logits(decoder, ids, mask, 300)
    assert torch.equal(first, stepped_logits(decoder, ids, mask, 300))
    model.model.norm.weight.data.neg_()
    assert torch.equal(-first, stepped_logits(decoder, ids, mask, 300))


def test_a_missing_block_ends_in_an_error_and_leaves_it_usable(monkeypatch):
    monkeypatch.setattr(megakernel_build, "CONFIG", megakernel_build.MegakernelConfig(max_polls=4096))
    decoder, (ids, mask) = megawatt.Decoder(build("llama", BF16, CASES["smollm2"][3])), left_padded(1, 9, "cuda")
    expected = stepped_logits(decoder, ids, mask, 6)
    decoder._step_state.session.engine.launchers[1, False].blocks -= 1
    decoder.step(ids[:, 0])
    torch.cuda.synchronize()
    with pytest.raises(RuntimeError, match="gave up waiting"):
        decoder.step(ids[:, 0])
    assert torch.equal(stepped_logits(decoder, ids, mask, 6), expected)
    decoder._step_state.session.engine.launchers[1, False].blocks *= 2
    with pytest.raises(RuntimeError, match="TOO_LARGE"):
        decoder.step(ids[:, 0])


QWEN3 = """
import transformers
config = transformers.Qwen3Config(
    vocab_size=1001, hidden_size=96, intermediate_size=160, num_hidden_layers={layers},
    num_attention_heads=6, num_key_value_heads=2, head_dim=48, attention_bias=True,
)
model = transformers.Qwen3ForCausalLM(config).to("cuda", torch.bfloat16).eval()
"""


each_gpu = pytest.mark.parametrize("emulated", ["", "sm_80"], ids=["this GPU", "sm_80"])


@each_gpu
@pytest.mark.sanitizer
def test_memcheck_finds_nothing(emulated, monkeypatch):
    monkeypatch.setenv("MEGAWATT_EMULATE", emulated)
    program = """
ids = torch.randint(1001, (3, 500))
with megawatt.use_backend("triton"), megawatt.use_backend("cuda", ops="decode"):
    megawatt.Decoder(model).generate(ids, do_sample=True, top_p=0.9, max_new_tokens=3)
    megawatt.Decoder(model, precision="int8").generate(ids, max_new_tokens=3)
"""
    assert_clean("memcheck", QWEN3.format(layers=2) + program)


@each_gpu
@pytest.mark.sanitizer
def test_racecheck_finds_nothing(emulated, monkeypatch):
    """One step, since polling is very slow under the tool; and no prompt, whose trace would run cuBLAS."""
    monkeypatch.setenv("MEGAWATT_EMULATE", emulated)
    program = """
from megawatt.engines.decode.cache import DecodeCache
from megawatt.engines.decode.megakernel.engine import MegakernelEngine
from megawatt.engines.decode.megakernel.sampler import CudaSampler
from megawatt.engines.decode.sampling import SamplingOptions
from megawatt.graph.guard import Guard
from megawatt.patch.integrations.transformers.decoding.reader import network_of

network, ids = network_of(model, Guard(model)), torch.tensor([[7]], device="cuda")
cache, like = DecodeCache(1, ids.device), randn(1, 2, 1, 48).detach()
cache.begin({0: 5}, 1)
cache.allocate_pages(0, like, like)
engine = MegakernelEngine(network, cache, None)
logits = engine.step(ids[0], [0], None)
for do_sample in (True, False):
    CudaSampler(SamplingOptions(1, do_sample=do_sample, top_p=0.9), ids, 1001)(logits, 0)
assert logits.isfinite().all() and engine.is_healthy
"""
    assert_clean("racecheck", QWEN3.format(layers=1) + program)

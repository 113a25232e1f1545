"""Runs the check of `make families` on a sample of model types, and compares with its committed result."""

import json
import random

import families
import pytest
import torch
import transformers
from tiny import assert_same_step, batch, build
from torch import nn

import megawatt
from megawatt.graph.rules import norms
from megawatt.ops.norm.op import norm

STORED = json.loads(families.RESULTS.read_text(encoding="utf-8"))
TYPES = {(each["head"], each["name"]): each for each in STORED["types"]}
SAMPLE = ["qwen3_moe", "gpt_oss", "deepseek_v3", "deepseek_v32", "gemma3_text", "opt", "mamba2", "modernbert"]
FULLY_FUSED = sorted(kind for kind, each in TYPES.items() if {"norm", "attention", "loss"} <= set(each["gains"]))


@pytest.mark.parametrize("kind", [kind for kind in TYPES if kind[1] in SAMPLE], ids=lambda kind: kind[1])
def test_a_type_is_right_and_gains_what_the_table_says(kind):
    verdict = families.judged(*kind)
    assert (verdict.status, verdict.note) == ("ok", "")
    assert list(verdict.gains) == TYPES[kind]["gains"] or transformers.__version__ != STORED["transformers"]


def test_a_wrong_norm_would_be_seen(monkeypatch):
    monkeypatch.setattr(norms, "norm", lambda *args, **options: norm(*args, **options | {"eps": 1e-4}))
    assert families.judged("causal", "llama").status == "WRONG"


def test_a_seeded_sample_reproduces_the_record_of_fifty_fully_fused_types():
    assert {each["status"] for each in TYPES.values()} == {"ok", "not built"}
    assert len(FULLY_FUSED) >= 50
    rng, others = random.Random(0), [kind for kind in FULLY_FUSED if kind[1] not in SAMPLE]
    for has_experts, count in ((False, 2), (True, 1)):
        for kind in rng.sample([kind for kind in others if TYPES[kind]["has_experts"] == has_experts], count):
            verdict = families.judged(*kind)
            assert (verdict.status, verdict.note) == ("ok", ""), kind
            if transformers.__version__ == STORED["transformers"]:
                assert verdict._asdict() | {"gains": list(verdict.gains)} == TYPES[kind]


class Rounded(nn.Linear):
    """A Linear whose weight is integers, as quantisation libraries write theirs."""

    def __init__(self, layer):
        super().__init__(layer.in_features, layer.out_features, False, "meta")
        self.weight = nn.Parameter((layer.weight * 100).to(torch.int8), requires_grad=False)

    def forward(self, x):
        return x @ self.weight.T.to(x.dtype) / 100


@pytest.mark.parametrize("optimized", ["before", "after"])
@pytest.mark.usefixtures("triton_forced")
def test_quantised_layers_run_their_own_forward(optimized):
    stock, ours = build(num_hidden_layers=1), build(num_hidden_layers=1)
    for model in (stock, megawatt.optimize(ours) if optimized == "before" else ours):
        layer = model.model.layers[0]
        layer.mlp.up_proj, layer.self_attn.k_proj = Rounded(layer.mlp.up_proj), Rounded(layer.self_attn.k_proj)
    assert_same_step(stock, ours if optimized == "before" else megawatt.optimize(ours), batch())
    skipped = megawatt.explain(megawatt.optimize(ours)).skipped
    assert [path for path, reason in skipped.items() if "it is a Rounded" in reason] == [
        "model.layers.0.self_attn.k_proj",
        "model.layers.0.mlp.up_proj",
    ]

import json
import warnings

import pytest
import torch

from megawatt.cli import main
from megawatt.harness.tune import Autotuner
from megawatt.ops.spec import all_specs
from megawatt.runtime import tuning
from megawatt.runtime.device import device_info
from megawatt.runtime.targets import TARGETS


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_says_that_it_needs_a_gpu(capsys):
    assert main(["tune"]) == 2
    assert "needs a CUDA GPU" in capsys.readouterr().err


@pytest.mark.compile
def test_the_shipped_table_has_a_valid_config_for_each_tuning_key():
    gpu = TARGETS["sm_90"]
    choices = Autotuner(gpu, list(all_specs())).choices
    assert set(json.loads((tuning._SHIPPED / "sm_90.json").read_text())["entries"]) == set(choices)
    with warnings.catch_warnings(action="error"):
        for key, choice in choices.items():
            tuning.tuned(gpu, key, choice.candidates)


@pytest.mark.gpu
def test_a_search_finds_a_candidate_that_is_then_used():
    gpu, key = device_info(torch.empty(0, device="cuda")), "attention/forward/64/mask"
    search = Autotuner(gpu, ["attention"])
    candidates, cases = search.choices[key]
    search.choices[key] = search.choices[key]._replace(candidates=candidates[1:3], cases=cases[:1])
    result = search.decide(key)
    tuning.store(gpu, {key: result.best})
    assert (result.timed, result.speedup >= 1) == (2, True)
    assert tuning.tuned(gpu, key, candidates) == result.best

"""The benchmarks of generate_batch, on a tiny shape."""

import functools

import pytest
import transformers
from tiny_benchmarks import assert_timed, assert_wrong, bench, shrink

from megawatt.harness import batching
from megawatt.patch.integrations.transformers.batching.choice import TokenChoice

pytestmark = [pytest.mark.usefixtures("reference_ops"), pytest.mark.slow]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    sizes = {"prompts": 3, "lengths": (2, 9), "new_tokens": 3}
    shrink(monkeypatch, batching.JOBS, "many-prompts", **sizes, contenders=batching.JOBS["many-prompts-8b"].contenders)
    job = batching.JOBS["many-prompts"]
    monkeypatch.setitem(batching.JOBS, "many-prompts", job._replace(architecture=job.architecture.with_layers(1)))
    # The stock cache would take most of the machine's memory.
    config = transformers.ContinuousBatchingConfig(num_blocks=4, block_size=64, max_batch_tokens=64)
    method = functools.partialmethod(transformers.GenerationMixin.generate_batch, continuous_batching_config=config)
    monkeypatch.setattr(transformers.GenerationMixin, "generate_batch", method)


def test_many_prompts_is_timed_beside_stock():
    assert_timed(rows := bench("many-prompts"))
    assert list(rows) == ["stock", "megawatt", "megawatt, FP8"]


def test_wrong_tokens_are_not_timed(monkeypatch):
    monkeypatch.setattr(TokenChoice, "__call__", lambda _, states, last, logits: (logits.argmin(1),))
    for row in bench("many-prompts", "megawatt").values():
        assert_wrong(row)

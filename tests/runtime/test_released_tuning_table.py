"""A tuning table that an earlier release wrote still reaches the kernels.

tuning-v1.json was written by `tuning.store` of release a72ce50, so it is never regenerated. It has each key of that
release that has several candidates, and names one that is neither the default nor the shipped table's.
"""

import json
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from support import SPECS
from triton.runtime.jit import JITFunction

import megawatt
from megawatt.harness.check import outputs_of
from megawatt.runtime import tuning
from megawatt.runtime.offline import dry_running_on
from megawatt.runtime.targets import TARGETS

pytestmark = [pytest.mark.compile, pytest.mark.filterwarnings("error:megawatt ignores")]
FIXTURE = Path(__file__).with_name("tuning-v1.json")
TABLE = json.loads(FIXTURE.read_bytes())
GPU = TARGETS["sm_90"]._replace(name=TABLE["card"])


class Tile(NamedTuple):
    rows: int
    cols: int


def install(content):
    path = tuning.cache_folder() / "tuning" / "nvidia-h100-80gb-hbm3.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    tuning.forget()


def as_stored(key, config):
    """Returns its fields, without those that were added since the release and have their defaults."""
    stored, defaults = TABLE["entries"].get(key, {}), config._field_defaults.items()
    return {name: x for name, x in config._asdict().items() if name in stored or (name, x) not in defaults}


def dry_run(spec, exercise):
    """Returns the Triton launches of both directions as text, and the configuration chosen for each key."""
    case, backend, dtype, call, backward = exercise
    tuning.forget()
    with dry_running_on(GPU), megawatt.use_backend(backend):
        outputs = outputs_of((call or spec.op)(**case.inputs(dtype, "meta")))
        if backward and outputs[0].requires_grad:
            torch.autograd.backward(outputs, list(map(torch.empty_like, outputs)))
        launches = repr(JITFunction.run.call_args_list)  # a mock, during a dry run
    return launches, {key: as_stored(key, config) for (_, key), config in tuning._chosen.items()}


def each_exercise():
    return [(spec, exercise) for spec in SPECS.values() for exercise in spec.exercises]


def entries_of_ops():
    return {key: entry for key, entry in TABLE["entries"].items() if not key.startswith("user/")}


def test_the_launchers_choose_every_entry():
    install(FIXTURE.read_text())
    chosen = {key: config for use in each_exercise() for key, config in dry_run(*use)[1].items()}
    assert {key: chosen.get(key) for key in entries_of_ops()} == entries_of_ops()


def test_each_entry_alone_changes_what_is_launched():
    uses = {key: use for use in each_exercise() for key in dry_run(*use)[1]}
    for key, entry in entries_of_ops().items():
        install(json.dumps(TABLE | {"entries": {}}))
        launches, chosen = dry_run(*uses[key])
        assert chosen[key] != entry, key
        assert dry_run(*uses[key])[0] == launches, key  # or any two runs would differ
        install(json.dumps(TABLE | {"entries": {key: entry}}))
        assert dry_run(*uses[key])[0] != launches, key


def test_a_users_own_kernel_gets_its_entry():
    candidates, x = [Tile(8, 128), Tile(4, 256), Tile(32, 64)], torch.empty(1, device="meta")
    with dry_running_on(GPU):
        assert megawatt.extend.tuned("snake", candidates, x) == Tile(8, 128)
        install(FIXTURE.read_text())
        assert megawatt.extend.tuned("snake", candidates, x) == Tile(32, 64)

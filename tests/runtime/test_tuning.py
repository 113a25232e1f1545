import json
import os
import subprocess
import sys
from typing import NamedTuple

import pytest

from megawatt.runtime import tuning
from megawatt.runtime.targets import DeviceInfo


class Config(NamedTuple):
    rows: int
    stages: int = 2


GPU, CANDIDATES = DeviceInfo("sm_86", 84, 101_376, "Some GPU / 24GB"), (Config(16), Config(32), Config(64, 3))
# As the first release wrote it.
VERSION_1 = '{"version": 1, "arch": "sm_86", "card": "Some GPU / 24GB", "entries": {"key": {"rows": 64, "stages": 3}}}'


@pytest.fixture
def path():
    path = tuning.table_path(GPU)
    path.parent.mkdir(parents=True)
    return path


def test_a_stored_choice_is_taken_and_others_are_kept():
    assert tuning.tuned(GPU, "key", CANDIDATES) == Config(16)
    tuning.store(GPU, {"key": Config(32), "other": Config(32)})
    tuning.store(GPU, {"other": Config(64, 3)})
    assert [tuning.tuned(GPU, key, CANDIDATES) for key in ("key", "other", "new")] == [*CANDIDATES[1:], Config(16)]
    assert tuning.tuned(GPU._replace(name="Another GPU"), "key", CANDIDATES) == Config(16)


WRITER = f"""
import collections, sys, time
from megawatt.runtime import tuning
from megawatt.runtime.targets import DeviceInfo
write = tuning.write_atomically
tuning.write_atomically = lambda *arguments: (time.sleep(0.5), write(*arguments))  # so that the two overlap
print("ready", flush=True)
tuning.store({GPU!r}, {{input(): collections.namedtuple("Config", "rows")(32)}})
"""


def test_two_processes_that_store_at_once_lose_nothing(path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MEGAWATT_CACHE_DIR": str(path.parents[1])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    writers = {key: subprocess.Popen([sys.executable, "-c", WRITER], env=environment, **pipes) for key in "ab"}
    assert [writer.stdout.readline() for writer in writers.values()] == ["ready\n"] * 2
    for key, writer in writers.items():
        print(key, file=writer.stdin, flush=True)
    for writer in writers.values():
        writer.communicate()
    assert [tuning.tuned(GPU, key, CANDIDATES) for key in writers] == [Config(32)] * 2


def test_version_1_opens(path):
    path.write_text(VERSION_1)
    assert tuning.tuned(GPU, "key", CANDIDATES) == Config(64, 3)


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (VERSION_1[:-9], "cannot be read"),
        ("\udcff", "cannot be read"),
        ("[]", "not a tuning table"),
        (VERSION_1.replace('"version": 1', '"version": 2'), "format version 2"),
        (VERSION_1.replace("Some", "Other"), "another GPU"),
        (VERSION_1.replace('{"rows": 64, "stages": 3}', "7"), "entries are damaged"),
        (VERSION_1.replace("64", "63"), "not a configuration of that kernel"),
        (VERSION_1.replace("rows", "cols"), "not a configuration of that kernel"),
    ],
)
def test_a_damaged_or_foreign_table_is_ignored_with_one_warning(path, content, why):
    path.write_text(content, errors="surrogateescape")
    with pytest.warns(UserWarning, match=why) as caught:
        assert [tuning.tuned(GPU, "key", CANDIDATES) for _ in range(2)] == [Config(16)] * 2
    assert len(caught) == 1


def test_a_table_that_cannot_be_read_is_set_aside_and_not_lost(path):
    path.write_text('{"version": 2}')
    tuning.store(GPU, {"key": Config(32)})
    assert json.loads(path.read_text())["entries"] == {"key": {"rows": 32, "stages": 2}}
    assert [aside.read_text() for aside in path.parent.glob("*.ignored")] == ['{"version": 2}']

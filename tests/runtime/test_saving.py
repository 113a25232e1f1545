"""Files that the user names: profiles, the lab's results and pictures."""

import contextlib
import os
import resource
from pathlib import Path

import pytest
from PIL import Image

import megawatt
from megawatt.cli import main
from megawatt.lab.figures import LabResults
from megawatt.runtime.cache import save_file

PROFILE = Path(__file__).parent.parent / "profiler" / "profile-v1.json"
WRITERS = {
    "profile.json": lambda path: megawatt.Profile.load(PROFILE).save(path),
    "profile.html": lambda path: megawatt.Profile.load(PROFILE).save(path),
    "lab.json": lambda path: LabResults(None, "a GPU").save(path.parent),
    "picture.png": lambda path: main(["sample", "model", "--output", str(path)]),
}


@contextlib.contextmanager
def file_size_limit(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("name", WRITERS)
def test_a_failed_save_leaves_the_earlier_file_intact(name, tmp_path, monkeypatch):
    monkeypatch.setattr("megawatt.harness.sample.sample_image", lambda *_, **__: Image.new("RGB", (4, 4)))
    WRITERS[name](path := tmp_path / name)
    earlier = path.read_bytes()
    with contextlib.suppress(OSError), file_size_limit(16):
        WRITERS[name](path)
    assert path.read_bytes() == earlier
    assert list(tmp_path.iterdir()) == [path]


def test_a_link_stays_a_link_and_a_private_file_stays_private(tmp_path):
    (target := tmp_path / "target").touch(0o600)
    (link := tmp_path / "link").symlink_to(target)
    save_file(link, b"new")
    assert (link.is_symlink(), target.read_bytes(), target.stat().st_mode & 0o777) == (True, b"new", 0o600)


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        save_file(pipe, b"new")
        assert reader.read() == b"new"


def test_a_missing_folder_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent/file'"):
        save_file(tmp_path / "absent" / "file", b"new")

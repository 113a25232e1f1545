"""Sorts tests into tiers. Most run on the GPU if there is one, and else in Triton's interpreter."""

import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
os.environ.setdefault("TRITON_INTERPRET", "0" if HAS_GPU else "1")
INTERPRETING = os.environ["TRITON_INTERPRET"] == "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("compile"):
        if INTERPRETING:
            pytest.skip("the compile tier needs TRITON_INTERPRET=0")
    elif not HAS_GPU and (item.get_closest_marker("gpu") or not INTERPRETING):
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_tuning_of_the_user(monkeypatch, tmp_path):
    from megawatt.runtime import tuning

    monkeypatch.setattr(tuning, "cache_folder", lambda: tmp_path / "cache")
    tuning.forget()


@pytest.fixture
def triton_forced():
    """So that no fallback can pass a kernel's test."""
    import megawatt

    with megawatt.use_backend("triton"):
        yield


@pytest.fixture
def repeatable():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def poisoned(monkeypatch):
    """Fresh memory holds NaN."""

    def poisoning(allocate):
        def poisoned_allocate(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

        return poisoned_allocate

    for owner, name in ((torch.Tensor, "new_empty"), (torch.Tensor, "new_empty_strided"), (torch, "empty_like")):
        monkeypatch.setattr(owner, name, poisoning(getattr(owner, name)))


@pytest.fixture
def no_users_ops():
    """None is left behind."""
    from megawatt.ops.spec import users_specs
    from megawatt.runtime.backends import registry

    yield
    while users_specs:
        del registry[users_specs.popitem()[0]]

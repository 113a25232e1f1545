"""Sorts tests into tiers. Most run on the GPU if there is one, and else in Triton's interpreter."""

import gc
import logging
import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
os.environ.setdefault("TRITON_INTERPRET", "0" if HAS_GPU else "1")
INTERPRETING = os.environ["TRITON_INTERPRET"] == "1"
BROKEN_CONTEXT = pytest.StashKey[str]()
MAX_CACHED_BYTES = 1 << 30

logging.getLogger("DeepSpeed").disabled = True  # it logs to stdout in whichever test first imports it


def pytest_addoption(parser):
    parser.addoption("--sample", metavar="NAME", help="run only a sample of the selected tests; see tests/samples.py")


@pytest.hookimpl(trylast=True)  # after -m has picked the tier
def pytest_collection_modifyitems(config, items):
    if (name := config.getoption("sample")) is None:
        return
    from samples import SAMPLES, select

    kept = set()
    for selector in SAMPLES[name]:
        kept.update(selected := select(selector, items))
        if not selected:  # as a collection error, which xdist's workers pass on
            message = f"{selector} of the sample {name!r} matches no test"
            config.hook.pytest_collectreport(report=pytest.CollectReport("tests/samples.py", "failed", message, []))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_collection_finish(session):
    from megawatt.runtime.threads import why_thread_unsafe

    if (reason := why_thread_unsafe()) is not None:  # or every test of a CUDA graph would fail, far from the cause
        message = f"{reason}; is pytest-xdist installed outside site-packages?"
        session.config.hook.pytest_collectreport(
            report=pytest.CollectReport("tests/conftest.py", "failed", message, [])
        )
    if INTERPRETING:
        import interpreter_caches

        interpreter_caches.install()
        gc.freeze()  # or every full collection walks all of torch and transformers
        gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("compile"):
        if INTERPRETING:
            pytest.skip("the compile tier needs TRITON_INTERPRET=0")
    elif not HAS_GPU and (item.get_closest_marker("gpu") or not INTERPRETING):
        pytest.skip("needs a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Fails the test that broke the CUDA context, even if it ended before the error reached the host."""
    report = yield
    if torch.cuda.is_initialized() and BROKEN_CONTEXT not in item.stash:
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            item.stash[BROKEN_CONTEXT] = f"{item.nodeid} broke the CUDA context: {error}"
            if not report.failed:
                report.outcome, report.longrepr = "failed", item.stash[BROKEN_CONTEXT]
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Ends the process after an illegal access or a device assertion, since every later CUDA call would fail."""
    result = yield
    if BROKEN_CONTEXT in item.stash:
        if hasattr(item.config, "workerinput"):
            # xdist replaces only a worker that dies. It blames the current test, whose reports have been sent.
            os._exit(1)
        item.session.shouldfail = item.stash[BROKEN_CONTEXT]
    elif HAS_GPU and torch.cuda.is_initialized() and torch.cuda.memory_reserved() > MAX_CACHED_BYTES:
        torch.cuda.empty_cache()  # the other workers share the GPU
    return result


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _isolated_tuning_tables(monkeypatch, tmp_path):
    from megawatt.runtime import tuning

    monkeypatch.setattr(tuning, "cache_folder", lambda: tmp_path / "cache")
    tuning.forget()


@pytest.fixture(autouse=True)
def _no_small_input_fallback(monkeypatch):
    """Keeps patches on for the tests' tiny models, which on a GPU they would leave to stock code."""
    from megawatt.patch import floor

    monkeypatch.setattr(floor, "is_on_gpu", lambda _: False)


@pytest.fixture(autouse=True)
def _our_attention_in_fp32(monkeypatch):
    """Keeps our kernel for the tests' fp32 models on every GPU. Off Hopper their attention would be left to SDPA."""
    from megawatt.nn import sdpa

    monkeypatch.setattr(sdpa, "is_hopper", lambda _: True)


@pytest.fixture
def triton_forced():
    """Forces the triton backend, so that no fallback can pass a kernel's test."""
    import megawatt

    with megawatt.use_backend("triton"):
        yield


@pytest.fixture(params=["triton", pytest.param("sm90", marks=pytest.mark.gpu)])
def backend(request):
    """Forces the portable backend, and then Hopper's."""
    from support import randn

    import megawatt
    from megawatt.runtime.device import is_hopper

    if request.param == "sm90" and not is_hopper(randn(1)):
        pytest.skip("needs a Hopper GPU")
    with megawatt.use_backend(request.param):
        yield request.param


@pytest.fixture
def dry_runs(monkeypatch):
    """Precedes each prompt and step of our loop by a dry run, which otherwise only the first on a GPU has."""
    from megawatt.runtime import launch_modes
    from megawatt.runtime.replay.precompile import dry_run

    def precompile(_, function, arguments):
        with launch_modes.compile_pool.set_to(object()), launch_modes.launches_skipped.set_to(True):
            dry_run(function, arguments)

    if not HAS_GPU:
        monkeypatch.setattr("megawatt.patch.integrations.transformers.decoding.traced.precompile", precompile)


@pytest.fixture
def repeatable():
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def poisoned(monkeypatch):
    """Fills newly allocated floating-point tensors with NaN."""

    def poisoning(allocate):
        def poisoned_allocate(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

        return poisoned_allocate

    for owner, name in ((torch.Tensor, "new_empty"), (torch.Tensor, "new_empty_strided"), (torch, "empty_like")):
        monkeypatch.setattr(owner, name, poisoning(getattr(owner, name)))


@pytest.fixture
def no_users_ops():
    """Unregisters the ops that the test defines."""
    from megawatt.ops.spec import user_specs
    from megawatt.runtime.backends import registry

    yield
    while user_specs:
        del registry[user_specs.popitem()[0]]


@pytest.fixture
def reference_ops():
    """Leaves the decode engine and its traces as they are, and runs the ops in PyTorch, which is quick."""
    import megawatt
    from megawatt.runtime.backends import registry

    with megawatt.use_backend("reference", ops=set(registry) - {"decode"}):
        yield

import accelerate
import pytest


@pytest.fixture(autouse=True)
def _isolated_trainers(monkeypatch):
    """Turns off TRL's telemetry, and resets the state that accelerate shares among all trainers."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    yield
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)

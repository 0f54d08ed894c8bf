import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture
def rehearsing(monkeypatch):
    """Train on even a tiny trusted set, so that small tests cover that pass."""
    monkeypatch.setattr("labelnoise_toolkit.meta.rehearsal._LEAST_ROWS", 2)

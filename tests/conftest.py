import logging
import os
import sys
from pathlib import Path

os.environ.update(
    NO_ALBUMENTATIONS_UPDATE="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    MASTER_ADDR="127.0.0.1",
    OMP_NUM_THREADS="1",  # the tests run side by side
)
if Path("/sys/class/net/lo").exists():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import lightning  # noqa: F401
import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)  # pytest may have imported it before the variable was set
logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
_checked = set()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("hub") and "LIGHTNING_REG_HUB" not in os.environ:
            item.add_marker(pytest.mark.skip(reason="set LIGHTNING_REG_HUB to download models"))


@pytest.fixture(autouse=True)
def _own_folder_and_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_DATA_DIR", str(tmp_path / ".wandb-data"))
    monkeypatch.setenv("WANDB_CACHE_DIR", str(tmp_path / ".wandb-cache"))
    yield
    os.environ.pop("PL_GLOBAL_SEED", None)


@pytest.fixture(autouse=True)
def _nothing_that_fails_on_apples_gpus():
    """A simulated CUDA device records its operations, and torch's own table says which of them MPS lacks."""
    yield
    if (simulator := sys.modules.get("fake_cuda")) and (unchecked := simulator.LOG.seen.keys() - _checked):
        import apple

        _checked.update(unchecked)
        assert apple.failures({operation: simulator.LOG.seen[operation] for operation in unchecked}) == []


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data, which is not part of the project."""
    if "LIGHTNING_REG_DATA" not in os.environ:
        pytest.skip("set LIGHTNING_REG_DATA to the folder of real data")
    return Path(os.environ["LIGHTNING_REG_DATA"])

"""Which GPU a trial gets. The GPUs are only claimed here, so none has to exist."""

import time
from pathlib import Path

import pytest
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator

import lightning_reg as reg
from lightning_reg.recipe.recipe import Recipe
from lightning_reg.studies.devices import Devices
from lightning_reg.studies.experiment import Fitted
from lightning_reg.studies.study import Study
from lightning_reg.studies.trial import Trial
from tests.commands import table_file


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr("lightning.fabric.accelerators.cuda.num_cuda_devices", lambda: 4)
    monkeypatch.setattr(CUDAAccelerator, "is_available", staticmethod(lambda: True))


def devices(jobs=None, **trainer):
    return Devices(Recipe("", {"trainer": trainer}), jobs)


@pytest.mark.parametrize(
    ("trainer", "gpus"),
    [({}, [0, 1, 2, 3]), ({"devices": 2}, [0, 1]), ({"devices": [3, 1]}, [3, 1]), ({"devices": "2,"}, [2])],
)
def test_a_study_keeps_to_the_gpus_of_its_recipe(four_gpus, trainer, gpus):
    assert (devices(**trainer).gpus, devices(**trainer).jobs) == (gpus, len(gpus))
    assert devices(accelerator="cpu", **trainer).gpus == []


@pytest.mark.parametrize("wrong", [[4], 0, "many"])
def test_gpus_that_are_not_there_are_refused(four_gpus, wrong):
    with pytest.raises(reg.InputError, match=r"^trainer\.devices: "):
        devices(devices=wrong)


def test_on_apples_gpu_one_trial_runs_at_a_time(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 6)
    monkeypatch.setattr(CUDAAccelerator, "is_available", staticmethod(lambda: False))
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    assert [devices().jobs, devices(accelerator="mps").jobs, devices(accelerator="cpu").jobs] == [1, 1, 6]


def test_more_jobs_than_gpus_share_them_evenly(four_gpus):
    shared = devices(jobs=4, devices=[1, 3])
    with shared.in_use(), shared.free_gpu() as a, shared.free_gpu() as b, shared.free_gpu() as c:
        with shared.free_gpu() as d:
            assert sorted([a, b, c, d]) == [1, 1, 3, 3]
        with shared.free_gpu() as again:
            assert again == d


def test_no_trial_is_sent_to_the_gpu_of_a_slow_one(four_gpus):
    class Uneven:
        """The first trial lasts until all the others are over."""

        def fit(self, recipe, harness):
            seed = recipe.get("seed")
            Path(f"started-{seed}").touch()
            while not Path("started-0").exists() or (seed == 0 and len(list(Path().glob("study/trials/*.json"))) < 3):
                time.sleep(0.05)
            return Fitted({"gpu": harness.device}, None)

    recipe = {"extends": "tabular", "data": {"path": str(table_file("t.csv"))}, "trainer": {"devices": [1, 3]}}
    with Study("tune", recipe, None, None, None, None) as study:
        study.experiment, study.folder, study._data = Uneven(), Path("study"), {}
        Path("study/trials").mkdir(parents=True)
        slow, *others = (s["gpu"] for s in study.run([Trial("", Recipe("", {"seed": seed})) for seed in range(4)]))
    assert others == [{1: 3, 3: 1}[slow]] * 3


@pytest.mark.cuda
def test_a_study_runs_on_the_gpu_and_says_so():
    recipe = {"extends": "tabular", "data": {"path": str(table_file("t.csv")), "target": "kind"}}
    result = reg.ablate(recipe | {"trainer": {"max_epochs": 1, "devices": 1}}, seeds=2)
    assert "The trials ran on cuda:0." in result.notes

"""Two real processes on loopback."""

import contextlib
import json
from pathlib import Path

import pytest
import torch

import lightning_reg as reg
from lightning_reg.core.folder import RunFolder
from tests import toys
from tests.commands import SMALL, image_folder, python
from tests.distributed import worker

RESIZING = "regularize.progressive_resizing={}"
TORCHRUN = (
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--rdzv-endpoint=127.0.0.1:0",
    "--local-addr=127.0.0.1",
)
ROUNDING = {"rtol": 0, "atol": 2e-5}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    python(*TORCHRUN, worker.__file__, "scenarios", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"rank{rank}.pt") for rank in (0, 1)]


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("one")):
        return worker.same_global_batch(1)


@pytest.mark.parametrize("name", toys.CALLBACKS)
def test_every_callback_gives_each_rank_the_same_weights_and_resumes(ranks, name):
    kind = "weights" if toys.make_callback(name).touches_weights else "parameters"
    toys.assert_same(ranks[0][name][kind], ranks[1][name][kind])
    toys.assert_same(ranks[0][name]["resumed"], ranks[0][name]["weights"])


@pytest.mark.parametrize("scenario", ["ddp", "fsdp2", "fsdp2 resumed", "fsdp2 resumed from shards"])
def test_two_processes_give_what_one_gives_on_a_validation_set_of_odd_size(ranks, single, scenario):
    for rank in ranks:
        toys.assert_same(rank[scenario], single, **ROUNDING)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_a_checkpoint_of_two_processes_holds_the_evaluated_weights(folder, single, strategy):
    module = reg.LitClassifier.load_from_checkpoint(folder / strategy / "step=12.ckpt", model=toys.net(False, 0))
    loss = module.score(module.outputs(worker.table(20).loader("val")))["loss"]
    assert loss == pytest.approx(float(single["metrics"]["val_loss"]), abs=1e-5)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_muon_orthogonalises_whole_matrices_in_two_processes(ranks, strategy):
    toys.assert_same(ranks[0][f"muon, {strategy}"], ranks[1][f"muon, {strategy}"])
    toys.assert_same(ranks[0][f"muon, {strategy}"], worker.under_muon(1), rtol=0, atol=2e-3)  # bfloat16's rounding


def test_under_fsdp2_the_averages_are_sharded_and_what_was_scored_is_delivered(ranks):
    first, second = (rank["fsdp2 with everything"] for rank in ranks)
    toys.assert_same(first["weights"], second["weights"])
    module = worker.classifier(norm=True)
    module.load_state_dict(first["weights"])
    assert module.score(module.outputs(worker.table(20).loader("val")))["loss"] == pytest.approx(
        first["score"], abs=1e-5
    )
    assert max(first["held"], first["best held"]) < 0.65 * sum(map(torch.numel, first["weights"].values()))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
@pytest.mark.parametrize("name", toys.CALLBACKS)
def test_a_logger_in_the_first_process_alone_changes_nothing(ranks, name, strategy):
    one, two = (ranks[0][f"{name}, {strategy}, {loggers}"] for loggers in ("one logger", "two loggers"))
    toys.assert_same(one["weights"], two["weights"])
    assert one["rows"] == two["rows"] != []


def test_an_unsynced_metric_gives_one_decision(ranks):
    first, second = (rank["unsynced"] for rank in ranks)
    assert first["best"] == second["best"] == {"score": 1.5, "epoch": 2, "step": 6, "source": "live"}
    assert first["epochs"] == second["epochs"] == 4
    toys.assert_same(first["weights"], second["weights"])


def test_draws_differ_by_rank_and_repeat_from_the_seed(ranks):
    first, second = (rank["draws"] for rank in ranks)
    assert len({*first["within batches"][:2], *second["within batches"][:2]}) == 4
    assert first["within batches"][:2] == first["within batches"][2:]
    assert first["between"] == second["between"]


def test_samples_that_lightnings_sampler_repeats_count_once(ranks):
    assert ranks[0]["padded"]["logged"] == pytest.approx(ranks[0]["padded"]["true"], abs=1e-6)


@pytest.mark.parametrize("launcher", ["ddp", "ddp_spawn", "ddp_fork"])
def test_every_launcher_gives_the_same_result(single, launcher):
    python(worker.__file__, launcher)
    toys.assert_same(torch.load("launched.pt"), single, **ROUNDING)


@pytest.mark.parametrize(
    ("launch", "settings"),
    [
        (
            ("-m",),
            (
                "imagenet",
                "model.name=resnet10t",
                "data.image_size=32",
                "data.batch_size=4",
                "data.num_workers=1",
                "trainer.max_epochs=1",
            ),
        ),
        ((*TORCHRUN, "-m"), ("image", *SMALL, "trainer.strategy=fsdp2", RESIZING)),
        (("-m",), ("image", *SMALL, "trainer.strategy=ddp_spawn", "wandb.project=demo", RESIZING)),
    ],
    ids=["imagenet", "fsdp2 under torchrun", "spawn"],
)
def test_devices_is_all_that_a_recipe_needs(launch, settings):
    image_folder("photos", suffix="jpg")
    done = python(
        *launch, "lightning_reg", "run", *settings, "data.path=photos", "trainer.accelerator=cpu", "trainer.devices=2"
    )
    (run,) = Path("runs").iterdir()
    summary = json.loads((run / "summary.json").read_text())
    assert done.stdout.count("Test accuracy") == 1
    assert (summary["weights"], summary["processes"]) == ("EMA", 2)
    assert f"in 2 processes, the first on cpu, with {summary['batch_size']} samples" in done.stdout
    chosen = next(row for row in RunFolder(run).history() if row["step"] == summary["best_step"])
    assert summary["val_loss"] == pytest.approx(chosen["val_loss"], abs=1e-5)

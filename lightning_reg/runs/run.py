"""One run of a recipe, from its settings to its folder."""

import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from lightning_reg.core.cluster import is_first_process, requeued_on_warning, time_warning
from lightning_reg.core.errors import InputError, RunError, first_line, system_fault
from lightning_reg.core.files import replacing, write_text
from lightning_reg.core.folder import RunFolder, claim_folder, write_json
from lightning_reg.core.shell import command_line
from lightning_reg.core.signals import stopped_by_signals
from lightning_reg.engine.internals import cluster_environment, set_root_folder
from lightning_reg.recipe.build import Parts, build, build_module
from lightning_reg.recipe.trainer import check_room, placement, trainer_settings
from lightning_reg.report.run_page import write_run_report
from lightning_reg.runs.evaluation import evaluate
from lightning_reg.runs.progress import RunProgress
from lightning_reg.runs.recording import RunRecorder
from lightning_reg.runs.request import Request, resolve_request
from lightning_reg.runs.resuming import check_place_in_epoch, last_checkpoint
from lightning_reg.runs.tracking import Tracker
from lightning_reg.serve.stored import StoredModel, read_checkpoint


@dataclass
class Result:
    folder: Path
    summary: dict[str, Any]
    wandb: str | None = None  # the run's address, or how to upload it


def run(recipe: str | Path | None, overrides: Iterable[str] = ()) -> Result | None:
    """Train a bundled recipe or a file, as `lightning-reg run` does. Processes but the first return None."""
    result = run_request(resolve_request(recipe, overrides))
    if result and result.wandb:
        print(f"W&B: {result.wandb}", file=sys.stderr)
    return result


def run_request(request: Request, announce: Callable[[Result], None] = lambda result: None) -> Result | None:
    """`announce` gets the result as soon as it is there, before W&B is waited for."""
    recorder = RunRecorder()
    with requeued_on_warning(lambda: _how_to_go_on(getattr(recorder, "folder", None))), ExitStack() as held:
        return _run(request, recorder, held, announce)
    return None


def _prepare(request: Request, recorder: RunRecorder) -> tuple[Parts, Trainer, int]:
    """Build what trains, and return the step to go on from."""
    recipe = request.recipe
    last = last_checkpoint(request.resume) if request.resume else None
    parts = build(recipe, StoredModel.from_checkpoint(last).data if last else None)
    shows_progress = trainer_settings(recipe).get("enable_progress_bar", True)
    trainer = parts.trainer([recorder, RunProgress()] if shows_progress else [recorder])
    if not (last and request.stored):
        return parts, trainer, 0
    check_room(recipe, request.stored, trainer, last)
    check_place_in_epoch(recipe, request.stored, trainer, last)
    return parts, trainer, last["global_step"]


def _run(request: Request, recorder: RunRecorder, held: ExitStack, announce: Callable[[Result], None]) -> Result | None:
    recipe, recorder.job = request.recipe, request.job
    tracker = Tracker.for_run(recipe)
    if is_first_process():  # reading the data can take long. If another left now, this one would wait for it
        time_warning.heed()
    parts, trainer, first_step = _prepare(request, recorder)
    checkpoint = request.resume.last if request.resume and request.resume.last.exists() else None
    if not trainer.is_global_zero:
        recorder.folder = RunFolder(Path())
        set_root_folder(trainer, Path(os.devnull))
        trainer.fit(parts.module, parts.data, ckpt_path=checkpoint)
        _leave_process_group()
        return None
    with recipe.blame("data"):
        parts.data.setup()  # a damaged test file must not come to light only after training
    time_warning.hold()  # until the folder is one that can be resumed
    out = tracker.place(request.out) if tracker else request.out
    recorder.folder = folder = request.resume or RunFolder(claim_folder(out, recipe.name))
    held.enter_context(folder.locked())
    set_root_folder(trainer, folder.path)
    if request.job:
        held.enter_context(request.job.working_in(folder.path))
    try:
        # While it trains, Lightning answers SIGTERM itself, between two steps.
        with stopped_by_signals(partial(_how_to_go_on, folder), ["SIGHUP"]):
            write_text(folder.recipe, recipe.as_yaml())
            folder.update_manifest(name=recipe.name, overrides=request.overrides, folder=str(folder.path.absolute()))
            if request.job and not request.resume:
                request.job.mark(folder.path)
            if tracker:
                trainer.loggers = list(tracker.start(recipe, folder.path, folder.manifest().get("wandb_id")))
                folder.update_manifest(wandb_id=tracker.id)
            if not cluster_environment(trainer).creates_processes_externally:  # or else all stop after a step
                time_warning.heed()
            _fit(trainer, parts, folder, checkpoint, first_step)
            time_warning.heed()
        with stopped_by_signals(partial(_how_to_go_on, folder)):
            result, pictures = _conclude(parts, trainer, folder)
            announce(result)
            result.wandb = tracker.finish(result.summary, pictures, folder.best) if tracker else None
            return result
    except OSError as error:
        if not folder.manifest_path.exists():
            folder.discard_if_unused()
        raise RunError(f"{system_fault(error)} {_how_to_go_on(folder)}".strip()) from None
    finally:
        if tracker:
            tracker.abandon()


def _how_to_go_on(folder: RunFolder | None) -> str:
    if folder is None or not folder.manifest_path.exists():
        return ""
    return f"Continue with: {command_line('lightning-reg', 'run', f'resume={folder.path}')}"


def _fit(trainer: Trainer, parts: Parts, folder: RunFolder, checkpoint: Path | None, first_step: int) -> None:
    if trainer.world_size > 1:  # when one process dies, Lightning kills the others without a word
        processes = f"Training in {trainer.world_size} processes. If one fails, all stop."
        print(processes, _how_to_go_on(folder), file=sys.stderr)
    try:
        trainer.fit(parts.module, parts.data, ckpt_path=checkpoint)
    except SIGTERMException:
        raise RunError(f"Stopped. {_how_to_go_on(folder)}", 128 + signal.SIGTERM) from None
    except SystemExit:  # how Lightning ends on Ctrl-C
        raise KeyboardInterrupt from None
    except Exception as error:
        if isinstance(error, ValueError | MisconfigurationException) and trainer.global_step == first_step:
            folder.discard_if_unused()  # a setting is wrong, and resuming would fail again
            raise InputError(" ".join(str(error).split())) from error
        if isinstance(error, InputError):
            raise RunError(f"{error} {_how_to_go_on(folder)}") from None
        if isinstance(error, OSError) and error.filename:
            raise
        log = folder.path / "error.log"
        failure = f"Training failed with {type(error).__name__}: {first_line(error)}"
        with suppress(OSError):
            write_text(log, traceback.format_exc())
            failure += f" (see {log})"
        raise RunError(f"{failure}\n{_how_to_go_on(folder)}") from error
    _leave_process_group()


def _leave_process_group() -> None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def _conclude(parts: Parts, trainer: Trainer, folder: RunFolder) -> tuple[Result, dict[str, Any]]:
    outcome = folder.manifest()["outcome"]
    if outcome["diverged"] and not outcome["chosen_by"]:
        kept = " The checkpoints hold the last finite weights." if folder.last.exists() else ""
        raise RunError(f"The loss stopped being finite in epoch {outcome['epochs'] - 1}. Lower optimizer.lr.{kept}")
    # The file is what users get, so the file is what is tested.
    checkpoint = read_checkpoint(folder.best)
    settings = checkpoint["hyper_parameters"]
    own_model = None if "model" in settings else build_module(parts.recipe, parts.data).model
    module = StoredModel.from_checkpoint(checkpoint).build(own_model)
    evaluation = evaluate(module.to(trainer.strategy.root_device), parts.data, parts.calibrate)
    if evaluation.calibration:
        settings.update(evaluation.calibration)
        with replacing(folder.best) as file:
            torch.save(checkpoint, file)
    sizes = {f"{split}_samples": len(parts.data.splits[split]) for split in ("train", "val", "test")}
    findings = parts.data.findings(module.cpu()) | parts.short_runs.findings()
    summary = evaluation.scores | outcome | sizes | findings | placement(trainer, parts.data) | {"seed": parts.seed}
    write_json(folder.summary, summary)
    answers: dict[str, Any] = {}
    shown = 0 if evaluation.targets is None else len(evaluation.targets)
    if evaluation.outputs is not None and evaluation.targets is not None:
        answers = module.task.pictures(evaluation.outputs, evaluation.targets, parts.data.classes)
    pictures = write_run_report(folder, parts, summary, answers, shown)
    return Result(folder.path, summary), pictures

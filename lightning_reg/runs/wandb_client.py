"""Calls to the W&B client that never prompt and never wait without end. Every private name of W&B's is here."""

import math
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

_SECONDS_TO_CONNECT = 15
_SECONDS_OF_SILENCE = 8  # an outage costs this twice: once for the checkpoint, and once in `finish`


def users_run() -> Any:
    """The run that the program has open. Without wandb imported there is none."""
    return getattr(sys.modules.get("wandb"), "run", None)


def agents_run_id() -> str | None:
    """The run that `wandb agent` expects. `wandb.sweep()` alone sets only the first variable."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def default_mode() -> str:
    import wandb

    return os.environ.get("WANDB_MODE") or wandb.setup().settings.mode


def has_key() -> bool:
    import wandb
    from wandb.sdk.lib.wbauth import read_netrc_auth

    settings = wandb.setup().settings
    given = os.environ.get("WANDB_API_KEY") or settings.api_key or settings.identity_token_file
    return bool(given or read_netrc_auth(host=settings.base_url))


def open_run(run_id: str, **options: Any) -> Any:
    """Start a run that leaves `wandb.run` alone. Its `finish` raises `TimeoutError` if the server holds it up."""
    import wandb

    settings = wandb.Settings(
        silent=True,
        console="off",
        symlink=False,  # a copy of the folder would hold the latest run twice
        init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", _SECONDS_TO_CONNECT)),
        finish_timeout=_patience(),
        finish_timeout_raises=True,
    )
    try:
        with nullcontext() if run_id == agents_run_id() else _outside_the_sweep():
            return wandb.init(id=run_id, reinit="create_new", settings=settings, **options)
    except (wandb.Error, TimeoutError, KeyboardInterrupt):
        # The client would keep the id for itself, and go on trying to connect when the process exits.
        wandb.setup().assert_service().inform_finish(run_id)
        raise


@contextmanager
def _outside_the_sweep() -> Iterator[None]:
    """While the process knows of a sweep, the client gives every run its id, project and parameters."""
    import wandb

    session = wandb.setup()
    settings = session.settings
    earlier = settings.sweep_id, settings.sweep_param_path, session._sweep_config
    settings.sweep_id = settings.sweep_param_path = session._sweep_config = None
    try:
        yield
    finally:
        settings.sweep_id, settings.sweep_param_path, session._sweep_config = earlier


def next_step(run: Any) -> int:
    """How many rows the server has already."""
    if not run.resumed:
        return 0
    run.log({}, commit=False)  # until a row is begun, the client says 0
    return run.step


def _patience() -> float:
    return float(os.environ.get("WANDB_FINISH_TIMEOUT", _SECONDS_OF_SILENCE))


def in_background(function: Callable[[], Any]) -> Future[Any]:
    """An executor would wait for its thread at exit."""
    future: Future[Any] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def record_model(run: Any, checkpoint: Path, metadata: Mapping[str, Any]) -> None:
    """Put the checkpoint in an offline run's folder, where the client would put it in the user's home."""
    # Always a copy, and never a path that could mean the user's file: some clients delete it when they sync.
    kept = Path(shutil.copy(checkpoint, tempfile.mkdtemp(prefix="model-", dir=Path(run.dir).parent)))
    # A sync opens the recorded path as it stands. The first holds until the run's folder moves, and the second whenever
    # the sync is started in that folder. The server makes one version of the two, since their contents are the same.
    for path in (kept, os.path.relpath(kept, run.settings.root_dir)):
        artifact = _model(run, kept, metadata)
        artifact.manifest.entries[kept.name].local_path = str(path)
        run.log_artifact(artifact, aliases=["best"])


def upload(run: Any, pictures: Mapping[str, Any], checkpoint: Path, metadata: Mapping[str, Any]) -> Future[Any]:
    """Wait for the upload for as long as bytes go out. It may still be going on afterwards."""
    artifact = _model(run, checkpoint.absolute(), metadata)

    def send() -> None:  # either call may wait for the server
        if pictures:
            run.log(dict(pictures))
        run.log_artifact(artifact, aliases=["best"]).wait()

    sending = in_background(send)
    most, moved_at = 0, time.monotonic()
    while wait([sending], timeout=0.5).not_done and time.monotonic() - moved_at < (_patience() or math.inf):
        with suppress(TimeoutError):
            status = run._interface.deliver_poll_exit().wait_or(timeout=1).response.poll_exit_response
            if status.pusher_stats.uploaded_bytes > most:  # sending the same bytes again is no progress
                most, moved_at = status.pusher_stats.uploaded_bytes, time.monotonic()
    return sending


def _model(run: Any, checkpoint: Path, metadata: Mapping[str, Any]) -> Any:
    import wandb

    artifact = wandb.Artifact(f"model-{run.id}", "model", metadata=dict(metadata))
    artifact.add_file(str(checkpoint), policy="immutable", skip_cache=True)
    return artifact

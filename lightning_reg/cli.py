"""The `lightning-reg` command: arguments and printing only. Each command imports what it needs."""

import argparse
import errno
import logging
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from lightning_reg.core.cluster import time_warning
from lightning_reg.core.errors import InputError, RunError, suggest, system_fault
from lightning_reg.core.folder import RunFolder
from lightning_reg.core.process import print_any_script, start_quickly
from lightning_reg.core.signals import stopped_by_signals
from lightning_reg.recipe.recipe import bundled_recipes, copy_recipe
from lightning_reg.recipe.sweeps import as_override

_NOT_FOR_WRITING = ("command", "action", "run", "model", "device", "input", "out")
_FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _ls(arguments: argparse.Namespace) -> None:
    for name, path in bundled_recipes().items():
        print(f"{name:16}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")


def _cp(arguments: argparse.Namespace) -> None:
    print(f"Wrote {copy_recipe(arguments.recipe, arguments.destination, arguments.overrides)}")


def _run(arguments: argparse.Namespace) -> None:
    from lightning_reg.runs.request import resolve_request

    request = resolve_request(arguments.recipe, arguments.overrides)  # ahead of torch, so that it fails at once
    time_warning.hold()
    _prepare()
    from lightning_reg.report import wording
    from lightning_reg.runs.run import Result, run_request

    def announce(result: Result) -> None:
        split, figures = wording.headline(result.summary)
        print(f"{split} {', '.join(f'{label} {value}' for label, value in figures.items())}.")
        print(*wording.sentences(result.summary), sep="\n")
        metrics = RunFolder(result.folder).latest_metrics().name
        print(f"Files are in {result.folder}: best.ckpt, report.html, summary.json, {metrics}.", flush=True)

    if (result := run_request(request, announce)) and result.wandb:
        print(f"W&B: {result.wandb}")


def _study(arguments: argparse.Namespace) -> None:
    from lightning_reg.recipe.recipe import load_recipe

    recipe = load_recipe(arguments.recipe, arguments.overrides)
    time_warning.hold()
    _prepare()
    import lightning_reg

    options = {k: v for k, v in vars(arguments).items() if k not in ("command", "action", "recipe", "overrides")}
    print(getattr(lightning_reg, arguments.command.replace("-", "_"))(recipe, **options))


def _predict(arguments: argparse.Namespace) -> None:
    _prepare()
    from lightning_reg.serve.predictor import load

    predictor = load(arguments.run, model=arguments.model, device=arguments.device)
    options = {k: v for k, v in vars(arguments).items() if k not in _NOT_FOR_WRITING}
    with stopped_by_signals():
        count = predictor.write_csv(arguments.input, arguments.out, **options)
    print(f"Wrote {count} prediction(s) to {arguments.out}")


def _export(arguments: argparse.Namespace) -> None:
    _prepare()
    from lightning_reg.serve.export import export

    with stopped_by_signals():
        folder = export(arguments.run, arguments.out, onnx=arguments.onnx, model=arguments.model)
    print(f"Wrote and checked {folder}: {', '.join(sorted(path.name for path in folder.iterdir()))}")


def _prepare() -> None:
    """Import Lightning, and leave out its notices, which are written for people who set up a Trainer themselves."""
    start_quickly()
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    warnings.formatwarning = lambda message, *details, **more: f"Warning: {message}\n"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`.\n")


def _parsers() -> tuple[_Parser, dict[str, _Parser]]:
    parser = _Parser(prog="lightning-reg", description="Train regularised models from recipes.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, action: Callable[[argparse.Namespace], None], summary: str, recipe: bool = True) -> Any:
        own = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        own.set_defaults(command=name, action=action)
        if recipe:
            own.add_argument("recipe", help="a bundled name or a path")
        if name == "cp":
            own.add_argument("destination", nargs="?", help="a file or a folder (default: NAME.yaml)")
        if recipe:
            own.add_argument(
                "overrides",
                nargs="*",
                default=[],
                metavar="key=value",
                help="as in trainer.max_epochs=10; null removes",
            )
        if action is _study:
            own.add_argument("--jobs", type=int, help="trials side by side (default: one for each GPU, or each core)")
        elif action in (_predict, _export):
            own.add_argument("run", help="a run's folder, a checkpoint or an export")
            own.add_argument("--model", metavar="IMPORT.PATH", help="what makes the net, if the run trained your own")
        return own

    command("ls", _ls, "list the bundled recipes", recipe=False)
    command("cp", _cp, "copy a recipe, to edit it")
    command("run", _run, "train a recipe into out=DIR, or continue a run with resume=DIR")
    keys = "a setting, or KEY=a,b,c with its values"
    ablate = command("ablate", _study, "measure what each regulariser adds")
    ablate.add_argument("--seeds", type=int, default=3, help="runs of each variant (default: 3)")
    ablate.add_argument(
        "--add", action="append", default=[], metavar="ENTRY", help="also try one more, as in swa or dropout.rate=0.2"
    )
    ablate.add_argument("--alone", action="store_true", help="add each one alone, instead of leaving each out")
    ablate.add_argument("--metric", help="default: val_acc, or val_rmse")
    ablate.add_argument("--test", action="store_true", help="score the test split, for a final table")
    tune = command("tune", _study, "choose strengths on validation data")
    tune.add_argument("--over", action="append", required=True, metavar="KEY", help=f"{keys}; may be repeated")
    tune.add_argument("--folds", type=int, help="cross-validate, instead of using the validation split")
    tune.add_argument("--trials", type=int, default=30, help="for several keys (default: 30)")
    tune.add_argument("--metric", help="the figure to choose by (default: the calibrated validation loss)")
    for study in (ablate, tune):
        study.add_argument("--mode", choices=["min", "max"], help="the metric's direction, if its name does not tell")
    tune.add_argument("--no-refine", dest="refine", action="store_false", help="try the grid and nothing else")
    decompose = command("bias-variance", _study, "split the error into bias and variance")
    decompose.add_argument("--over", metavar="KEY", help=keys)
    decompose.add_argument("--resamples", type=int, default=10, help="refits for each value (default: 10)")
    decompose.add_argument("--noise", type=float, help="the variance of the targets' noise, if you know it")
    predict = command("predict", _predict, "answer on new data", recipe=False)
    predict.add_argument("input", help="a file, or a folder of images or clips")
    predict.add_argument("--out", required=True, metavar="FILE.csv")
    predict.add_argument("--samples", type=int, metavar="N", help="passes of Monte Carlo dropout")
    predict.add_argument("--flip", action="store_true", help="average each image with its mirror image")
    predict.add_argument("--probabilities", action="store_true", help="add a column for each class")
    predict.add_argument("--force", action="store_true", help="replace a file that is not earlier predictions")
    predict.add_argument("--encoding", default="utf-8-sig", help="of the input, such as cp1252 (default: UTF-8)")
    predict.add_argument("--sheet", help="the one sheet of a workbook to read")
    predict.add_argument("--decimal", metavar="MARK", help=". or , where the input leaves that open")
    predict.add_argument("--date-format", metavar="FORMAT", help="as in %%d/%%m/%%Y, where the input leaves that open")
    predict.add_argument("--batch-size", type=int)
    predict.add_argument("--device", default="auto")
    export = command("export", _export, "write the model in forms that need no lightning_reg", recipe=False)
    export.add_argument("--out", metavar="DIR", help="default: export/ in the run's folder")
    export.add_argument("--onnx", action="store_true", help="write model.onnx too")
    return parser, commands.choices


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, commands = _parsers()
    if not argv or argv[0] not in commands:
        if argv and not argv[0].startswith("-"):
            raise InputError(f"There is no command {argv[0]!r}. {suggest(argv[0], commands)}")
        parser.parse_args(argv or ["--help"])
    words = [as_override(word) for word in argv[1:]] if argv[0] == "run" else argv[1:]  # `run` has no options
    arguments = commands[argv[0]].parse_intermixed_args(words)
    # A word with "=" is an override, wherever it stands: `run resume=DIR`, `cp digits seed=1`.
    for name in {"run": ["recipe"], "cp": ["destination"]}.get(argv[0], ()):
        if "=" in (word := vars(arguments)[name] or "") and not Path(word).is_file():
            arguments.overrides.insert(0, word)
            setattr(arguments, name, None)
    return arguments


def main(argv: Sequence[str] | None = None) -> int:
    print_any_script()
    try:
        arguments = _parse(sys.argv[1:] if argv is None else argv)
        arguments.action(arguments)
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    except OSError as error:
        print(system_fault(error), file=sys.stderr)
        return 1 if error.errno in _FULL_DISK else 2
    except RunError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("Stopped.", file=sys.stderr)
        return 130
    return 0

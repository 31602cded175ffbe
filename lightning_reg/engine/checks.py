"""What is refused or warned about before the first step."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import Trainer

from lightning_reg.core.errors import InputError
from lightning_reg.core.regularizer import Hooks
from lightning_reg.engine.packages import averagers, classes
from lightning_reg.engine.run_state import callbacks_of, is_dev_run, total_steps, warn
from lightning_reg.optim.step_size import decay_per_step

# These keep the weights in flat or offloaded storage of their own, out of the owner's reach.
_REFUSED_STRATEGIES = ("strategies.FSDPStrategy", "strategies.DeepSpeedStrategy", "strategies.XLAStrategy")
_NEGLIGIBLE_SHRINKAGE = 0.01


def check_company(trainer: Trainer, regularizers: Sequence[Hooks]) -> None:
    """Refuse callbacks and strategies that cannot be right together."""
    for kind, count in Counter(type(r) for r in regularizers if r.unique).items():
        if count > 1:
            raise InputError(f"The Trainer has {count} {kind.__name__} callbacks, which would act twice. Keep one.")
    if sum(r.restore_best for r in regularizers) > 1:
        raise InputError("Two EarlyStopping callbacks restore weights. Give one of them restore_best=False.")
    ours = next((type(r).__name__ for r in regularizers if r.touches_weights), None)
    if ours is None:
        return
    if theirs := callbacks_of(trainer, averagers()):
        raise InputError(
            f"Lightning's {type(theirs[0]).__name__} swaps weights behind the back of lightning_reg's {ours}. "
            "Use lightning_reg.EMA or lightning_reg.SWA in its place."
        )
    if callbacks_of(trainer, classes("callbacks.ModelPruning")):
        raise InputError(
            f"Lightning's ModelPruning replaces the parameters that {ours} follows. Prune before or after the fit."
        )
    strategy: Any = trainer.strategy
    name = type(strategy).__name__
    is_model_parallel = isinstance(strategy, classes("strategies.ModelParallelStrategy"))
    if is_model_parallel and strategy.device_mesh["tensor_parallel"].size() > 1:
        name += " with tensor parallelism"
    elif not isinstance(strategy, classes(*_REFUSED_STRATEGIES)):
        return
    raise InputError(
        f"{ours} does not work under {name}. Use DDP, or FSDP2 through ModelParallelStrategy(tensor_parallel_size=1)."
    )


def check_optimizers(trainer: Trainer, regularizers: Sequence[Hooks]) -> None:
    steps = total_steps(trainer)
    for optimizer in trainer.optimizers:
        is_real = bool(optimizer.param_groups)  # Lightning has a stand-in for a module without one
        if is_real and any(r.touches_weights for r in regularizers) and not hasattr(type(optimizer).step, "hooked"):
            raise InputError(
                f"{type(optimizer).__name__} does not run torch's step hooks, so its steps cannot be followed. "
                "Its constructor has to call torch.optim.Optimizer's."
            )
        shrinkage = decay_per_step(optimizer) * steps
        # A restored optimizer still has its old settings here, which the module may be about to replace.
        if 0 < shrinkage < _NEGLIGIBLE_SHRINKAGE and not is_dev_run(trainer) and not trainer.ckpt_path:
            warn(
                trainer,
                f"Weight decay is too small to matter: over these {steps} steps it shrinks the weights by at most "
                f"{100 * shrinkage:.2g}%. Train longer, raise it (AdamW usually takes 0.05 to 0.5), or set it to 0.",
            )
            return

"""Regression."""

from typing import Any

from torch import nn

from lightning_reg.core.arguments import Positive, PositiveCount, checked
from lightning_reg.modules.base import LitModule
from lightning_reg.tasks.regression import Regression


class LitRegressor(LitModule):
    """Trains any net on half the mean squared error, the convention of scikit-learn's `Lasso` and `ElasticNet`.

    The net learns the standardised target, and the module answers in the target's own units. It logs
    `train_loss`, and `loss` (both standardised), `rmse` and `mae` for validation and test.

    Args:
        target_mean: With `target_std`, the standardisation. By default it is that of the training split of one of
            our DataModules, and otherwise none.
        **shared: The arguments of `LitModule`.
    """

    task_class = Regression

    @checked
    def __init__(
        self,
        model: str | nn.Module,
        num_outputs: PositiveCount = 1,
        pretrained: bool = False,
        *,
        target_mean: float | None = None,
        target_std: Positive | None = None,
        **shared: Any,
    ) -> None:
        super().__init__(model, num_outputs, pretrained, **shared)
        self._finish_init(num_outputs=num_outputs, target_mean=target_mean, target_std=target_std)

"""Next-token prediction."""

from typing import Any

from torch import nn

from lightning_reg.core.arguments import AtLeastTwo, Fraction, checked
from lightning_reg.modules.base import LitModule
from lightning_reg.tasks.language_modelling import LanguageModelling


class LitLanguageModel(LitModule):
    """Trains any net that maps `N×T` tokens to `N×T×V` logits, on `N×T` next tokens with −100 for padding.

    It logs `train_loss`, and `loss` (per token, never smoothed), `perplexity` and `token_acc` for validation and test.

    Args:
        vocab_size: V.
        label_smoothing: ε of the training loss. Padding counts for nothing, smoothed or not.
        **shared: The arguments of `LitModule`.
    """

    task_class = LanguageModelling

    @checked
    def __init__(
        self,
        model: str | nn.Module,
        vocab_size: AtLeastTwo,
        pretrained: bool = False,
        *,
        label_smoothing: Fraction = 0.1,
        **shared: Any,
    ) -> None:
        super().__init__(model, vocab_size, pretrained, **shared)
        self._finish_init(vocab_size=vocab_size, label_smoothing=label_smoothing)

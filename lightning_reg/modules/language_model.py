"""Next-token prediction."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from lightning_reg.core.arguments import AtLeastTwo, Fraction, checked
from lightning_reg.functional.targets import IGNORE_INDEX
from lightning_reg.modules.base import LitModule, Metrics
from lightning_reg.modules.metrics import Mean, Perplexity


class LitLanguageModel(LitModule):
    """Trains any net that maps `N×T` tokens to `N×T×V` logits, on `N×T` next tokens with −100 for padding.

    It logs `train_loss`, and `loss` (per token, never smoothed), `perplexity` and `token_acc` for validation and test.

    Args:
        vocab_size: V.
        label_smoothing: ε of the training loss. Padding counts for nothing, smoothed or not.
        **shared: The arguments of `LitModule`.
    """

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

    def _training_loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _token_loss(outputs, targets, self.hparams["label_smoothing"])

    def _metrics(self) -> Metrics:
        return {"perplexity": Perplexity(), "token_acc": Mean()}

    def _update(self, metrics: Any, outputs: Tensor, targets: Tensor) -> None:
        tokens = (targets != IGNORE_INDEX).sum()
        loss = _token_loss(outputs, targets)
        metrics["loss"].update(loss, tokens)
        metrics["perplexity"].update(loss, tokens)
        metrics["token_acc"].update((outputs.argmax(dim=-1) == targets).sum() / tokens, tokens)


def _token_loss(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), label_smoothing=smoothing)

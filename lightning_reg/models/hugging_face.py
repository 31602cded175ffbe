"""A Hugging Face encoder with a classifier on it."""

import json
from typing import Any

from torch import Tensor, nn

from lightning_reg.core.errors import ArgumentError, first_line
from lightning_reg.core.extras import require


class HuggingFaceClassifier(nn.Module):
    """Maps padded token ids to logits. `rebuild_args` make the same net again without the network."""

    def __init__(
        self, name: str, num_outputs: int, pretrained: bool, pad_id: int = 0, config: dict[str, Any] | None = None
    ) -> None:
        super().__init__()
        transformers = require("transformers", "text")
        kind = transformers.AutoModelForSequenceClassification
        try:
            if config is not None:
                self.net = kind.from_config(transformers.AutoConfig.for_model(**config), trust_remote_code=False)
            elif pretrained:
                self.net = kind.from_pretrained(
                    name, num_labels=num_outputs, ignore_mismatched_sizes=True, trust_remote_code=False
                )
            else:
                self.net = kind.from_config(
                    transformers.AutoConfig.from_pretrained(name, num_labels=num_outputs, trust_remote_code=False)
                )
        except (OSError, ValueError) as error:
            raise ArgumentError("name", f"cannot load {name!r}: {first_line(error)}") from None
        self.net.float().train()
        self.pad_id = pad_id
        self.rebuild_args = {"pad_id": pad_id, "config": json.loads(self.net.config.to_json_string(use_diff=False))}

    def forward(self, ids: Tensor) -> Tensor:
        return self.net(input_ids=ids, attention_mask=(ids != self.pad_id).long()).logits

"""A classifier that is no transformer: a bag of hashed token n-grams (Joulin et al. 2016, arXiv:1607.01759).

Importing this module lets the Auto classes of transformers load one.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForSequenceClassification, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import SequenceClassifierOutput

NGRAMS = "ngrams"
"""What `student` takes for one."""
# Stored models depend on these. Longer n-grams gained nothing on validation data.
ALONE, FIRST, SECOND = 1_540_483_477, 1_274_126_177, 1_103_515_245
PRIME = 2**31 - 1


class NgramConfig(PretrainedConfig):
    model_type = "hf_distill_ngrams"

    def __init__(self, buckets: int = 1024, **options: Any) -> None:
        super().__init__(**options)
        self.buckets = buckets


class NgramsForSequenceClassification(PreTrainedModel):
    config_class = NgramConfig

    def __init__(self, config: NgramConfig) -> None:
        super().__init__(config)
        self.table = nn.Embedding(config.buckets, config.num_labels)
        self.bias = nn.Parameter(torch.zeros(config.num_labels))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if module is self.table:
            nn.init.zeros_(self.table.weight)

    def bags(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """For each token: its own bucket and that of the pair which it ends; and its weight."""
        tokens = (input_ids + 1) * attention_mask  # so padding, on either side, is the same as the text's edge
        before = torch.cat([tokens[:, :1] * 0, tokens[:, :-1]], 1)
        hashes = torch.stack([tokens * ALONE, before * FIRST + tokens * SECOND], -1)
        real = attention_mask.float()
        return hashes % PRIME % self.config.buckets, real / real.sum(1, keepdim=True).sqrt()

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **_: Any) -> Any:
        buckets, weights = self.bags(
            input_ids, torch.ones_like(input_ids) if attention_mask is None else attention_mask
        )
        return SequenceClassifierOutput(logits=(self.table(buckets).sum(2) * weights[..., None]).sum(1) + self.bias)


AutoConfig.register(NgramConfig.model_type, NgramConfig, exist_ok=True)
AutoModelForSequenceClassification.register(NgramConfig, NgramsForSequenceClassification, exist_ok=True)

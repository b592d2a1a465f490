"""A PyTorch model behind the interface of `Predictor.logits`, for checking and comparing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hf_distill.console import progress
from hf_distill.models import input_names, length_limit, only
from hf_distill.texts import Text

TOKENS_MEASURED = 1024


class TorchPredictor:
    def __init__(self, model: Any, tokenizer: Any, max_length: int | None = None) -> None:
        self.model, self.tokenizer = model.eval(), tokenizer
        self.max_length = length_limit(model, tokenizer, max_length)
        self.input_names = input_names(model)

    def truncated_share(self, texts: Sequence[Text]) -> float:
        encoded = self.tokenizer(list(texts), truncation=True, max_length=self.max_length + 1)
        return float(np.mean([len(ids) > self.max_length for ids in encoded["input_ids"]]))

    @torch.inference_mode()
    def hidden_mean_square(self, texts: Sequence[Text], layers: Sequence[int]) -> float:
        """The mean square of these layers' hidden states over real tokens. Of long texts, the first few are enough."""
        options = {"padding": True, "truncation": True, "max_length": self.max_length, "return_tensors": "pt"}
        encoded = self.tokenizer(list(texts), **options).to(self.model.device)
        rows = max(2, TOKENS_MEASURED // encoded["input_ids"].shape[1])
        batch = {name: values[:rows] for name, values in encoded.items()}
        states = self.model(**only(batch, self.input_names), output_hidden_states=True).hidden_states
        real = torch.stack([states[layer][batch["attention_mask"].bool()] for layer in layers])
        return real.float().square().mean().item()

    @torch.inference_mode()
    def logits(self, texts: Sequence[Text], batch_size: int = 32, description: str = "") -> NDArray[np.float32]:
        """The raw outputs, in the order of `texts`. A description turns on a progress bar."""
        encoded = self.tokenizer(list(texts), truncation=True, max_length=self.max_length)
        order = sorted(range(len(texts)), key=lambda index: len(encoded["input_ids"][index]))
        logits = np.empty((len(texts), self.model.config.num_labels), np.float32)
        starts = range(0, len(order), batch_size)
        for start in progress(description, starts) if description else starts:
            rows = order[start : start + batch_size]
            batch = {name: [values[row] for row in rows] for name, values in encoded.items()}
            padded = self.tokenizer.pad(batch, return_tensors="pt").to(self.model.device)
            logits[rows] = self.model(**only(padded, self.input_names)).logits.float().cpu().numpy()
        return logits

"""A PyTorch model behind the interface of the served one, for checking and comparing."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from hf_distill.calling import call, input_names
from hf_distill.depths import states_field
from hf_distill.end_tokens import one_end_in_each_row
from hf_distill.serving.decoders.base import Array, Decoder
from hf_distill.serving.model import Feed, Model
from hf_distill.tasks.base import Task, real_tokens

TOKENS_IN_A_BATCH, TOKENS_MEASURED = 4096, 1024


class TorchPredictor(Model):
    tokens_in_a_batch = TOKENS_IN_A_BATCH

    def __init__(self, task: Task, model: Any, processor: Any, decoder: Decoder | None = None) -> None:
        self.task, self.model, self.processor = task, model.eval(), processor
        self.decoder = decoder or task.decoder(model, processor)

    def run(self, batches: Sequence[Any], feed: Feed, sizes: Sequence[int]) -> list[Sequence[Array]]:
        return [self.on_batch(feed(batch)) for batch in batches]

    @torch.no_grad()
    def on_batch(self, feed: Mapping[str, Array]) -> list[Array]:
        outputs = self.task.served(self.model, self.tensors(feed), self.decoder.settings)
        return [outputs[name].float().cpu().numpy() for name in self.decoder.output_names]

    def tensors(self, feed: Mapping[str, Array]) -> dict[str, torch.Tensor]:
        """On the model's device, and without segment ids that its tokenizer would not have made."""
        device, unmade = next(self.model.parameters()).device, not self.decoder.settings.get("segment_ids")
        return {
            name: torch.from_numpy(each).to(device) if isinstance(each, np.ndarray) else each
            for name, each in feed.items()
            if not (unmade and name == "token_type_ids")
        }

    def truncated_share(self, inputs: Sequence[Any]) -> float:
        limit = self.decoder.settings.get("max_length")
        if limit is None or self.decoder.in_windows:
            return float(np.mean(list(map(self.decoder.leaves_a_part_unread, inputs))))
        encoded = self.processor(list(self.decoder.flattened(inputs)), truncation=True, max_length=limit + 1)
        return float(np.mean([len(ids) > limit for ids in encoded["input_ids"]]))

    @torch.no_grad()
    def hidden_mean_square(self, inputs: Sequence[Any], layers: Sequence[int]) -> float:
        """The mean square of these layers' hidden states over real tokens. Of long texts, the first few are enough."""
        flat, limit = self.decoder.flattened(inputs), self.decoder.settings.get("max_length")
        batch = self.tensors(self.task.processed(self.processor, flat, limit))
        rows = max(2, TOKENS_MEASURED // real_tokens(batch).shape[1])
        batch = {name: values[:rows] for name, values in batch.items()}
        with one_end_in_each_row(self.model, batch) as even:
            outputs = call(self.model, even, input_names(self.model), output_hidden_states=True)
        states = outputs[states_field(outputs)]
        real = real_tokens(batch).expand(states[0].shape[:2])
        return torch.stack([states[layer][real] for layer in layers]).float().square().mean().item()

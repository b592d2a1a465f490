"""Training on the student's own text, which the teacher then corrects (Agarwal et al. 2023, arXiv:2306.13649)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hf_distill.calling import on_device
from hf_distill.language_models import write
from hf_distill.serving.generating import NO_TOKEN
from hf_distill.serving.sequences import Line, Sampling
from hf_distill.tasks.base.generating import SAMPLED


@dataclass
class OnPolicy:
    task: Any
    decoder: Any
    processor: Any
    teachers: Sequence[Any]

    def applied(self, batches: list[dict[str, Any]], model: Any, args: Any, step: int) -> list[dict[str, Any]]:
        """One optimizer step's batches. Every process, and a resumed run, makes the same choice for a step."""
        if np.random.default_rng([args.seed, step]).random() >= args.on_policy:
            return batches
        seeds = np.random.default_rng([args.seed, step, args.process_index]).integers(2**31, size=len(batches))
        temperature = 1.0 if args.sampling_temperature is None else args.sampling_temperature
        was_training = model.training
        try:
            return [
                self._sampled(batch, model.eval(), Sampling(args.max_new_tokens, temperature, seed=seed), args.device)
                for batch, seed in zip(batches, seeds.tolist())
            ]
        finally:
            model.train(was_training)

    def _sampled(self, batch: dict[str, Any], model: Any, sampling: Sampling, device: torch.device) -> dict[str, Any]:
        feeder, settings = self.decoder.feeder, self.decoder.settings
        prompts = [feeder.shortened(each, sampling.max_new_tokens) for each in self.task.prompts(batch)]
        feed = feeder.feed([Line(each, None, sampling) for each in prompts])
        inputs = on_device({name: torch.from_numpy(feed[name]) for name in ("input_ids", "attention_mask")}, device)
        # A vocabulary's padding stands for no token, and a teacher with less of it could not read one.
        size, *sizes = (each.config.get_text_config().vocab_size for each in (model, *self.teachers))
        written = write(model, inputs, sampling, settings, banned=range(min(sizes), size)).cpu()
        examples = [
            self.task.continued(prompt, row[row != NO_TOKEN].tolist(), settings)
            for prompt, row in zip(prompts, written)
        ]
        by_example = {name: value for name, value in batch.items() if getattr(value, "ndim", 2) == 1}
        marks = {SAMPLED: torch.ones(len(examples), dtype=torch.bool)}
        return by_example | self.task.collator(self.processor)(examples) | marks

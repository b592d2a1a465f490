"""The next token: of a plain text, of a prompt's completion, or of a chat's answers."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM

from hf_distill.data.columns import holds, plain
from hf_distill.data.exchanges import PROMPT_NAMES, is_chat
from hf_distill.data.table import Table
from hf_distill.exchanges import Exchange
from hf_distill.losses.logits import NO_LABEL
from hf_distill.serving.decoders.base import Array
from hf_distill.serving.decoders.texts import Reading
from hf_distill.tasks.base import Batch, real_tokens
from hf_distill.tasks.base.generating import SCORED, Generating, perplexity
from hf_distill.tasks.base.token_batches import TokenCollator
from hf_distill.tasks.base.training import Example

OWN_TOKENS = ()
"""The gold label of every row: its tokens are in the row itself."""


class Guesses(NamedTuple):
    reading: Reading
    size: int
    """The bytes of the scored text."""
    by_place: dict[int, str]
    """Each guess as it is spelt, by the characters before it, which are the same under any tokenizer."""


class CausalLM(Generating):
    name, pipeline_tag = "causal-lm", "text-generation"
    model_class, head = AutoModelForCausalLM, "CausalLM"
    main_metric, metrics = "accuracy", ("perplexity", "bits_per_byte", "accuracy")
    main_metric_counts_tokens = True

    def find_labels(self, tables: Sequence[Table], texts: Sequence[str], named: str | None) -> tuple[str, ...]:
        if holds(tables[0], texts[0], is_chat):
            return tuple(texts[-1:])
        return super().find_labels(tables, texts, named) if plain(texts[0]) in PROMPT_NAMES else tuple(texts[1:])

    def gold(self, exchange: Exchange) -> Any:
        return OWN_TOKENS if exchange.is_whole else None

    def collator(self, processor: Any) -> Any:
        return TokenCollator(processor, labels_are_inputs=True)

    def labels(self, batch: Batch) -> Tensor:
        """As in transformers, a batch has each label at its own token. The state before that predicts it."""
        real = real_tokens(batch)
        following = batch["labels"][:, 1:].masked_fill(~(real[:, 1:] & real[:, :-1]), NO_LABEL)
        return functional.pad(following, (0, 1), value=NO_LABEL)

    def derived(self, batch: Batch) -> dict[str, Tensor]:
        """The positions, which with the tokens are all that tells one cached row from another."""
        labels = super().derived(batch)[SCORED]
        return {SCORED: torch.arange(labels.shape[1], device=labels.device).where(labels != NO_LABEL, NO_LABEL)}

    def prompts(self, batch: Batch) -> list[list[int]]:
        """All before the last scored stretch, or the first quarter of a text that is scored throughout."""
        prompts = []
        for ids, labels, real in zip(batch["input_ids"], self.labels(batch), real_tokens(batch)):
            ids, scored = ids[real].tolist(), (labels[real] != NO_LABEL).tolist()
            starts = [place for place in range(1, len(ids)) if scored[place] and not scored[place - 1]]
            prompts.append(ids[: (starts[-1] if starts else len(ids) // 4) + 1])
        return prompts

    def continued(self, prompt: list[int], written: list[int], settings: Mapping[str, Any]) -> Example:
        return {"input_ids": prompt + written, "labels": [NO_LABEL] * len(prompt) + written}

    def decide(self, decoder: Any, outputs: Sequence[Any]) -> list[Any]:
        vocabulary, answers = decoder.feeder.vocabulary, []
        for reading in outputs:
            places = accumulate((len(vocabulary.piece(token).strip()) for token in reading.targets), initial=0)
            by_place = {place: vocabulary.piece(token).strip() for place, token in zip(places, reading.guesses)}
            answers.append(Guesses(reading, len(vocabulary.text(reading.targets).encode()), by_place))
        return answers

    def tally(self, answers: Sequence[Any], gold: Sequence[Any], classes: Sequence[str]) -> Array:
        """The right guesses and all that were compared; the loss, with its tokens and their bytes."""
        return np.array(
            [
                (sum(hits := _hits(each, label)), len(hits), each.reading.loss, len(each.reading.targets), each.size)
                for each, label in zip(answers, gold)
            ]
        )

    def scores(self, tallies: Array, weights: Array) -> dict[str, float]:
        right, compared, loss, tokens, size = (weights @ tallies).tolist()
        return {
            "accuracy": right / compared if compared else 1.0,
            "perplexity": perplexity(loss, tokens),
            "bits_per_byte": loss / math.log(2) / max(size, 1),
        }

    def errors(self, tallies: Array) -> Array:
        return 1 - tallies[:, 0] / tallies[:, 1].clip(1)

    def show(self, label: Any, value: Any, decoder: Any) -> str:
        if label == OWN_TOKENS:
            return "the text itself"
        right, tokens = sum(_hits(label, OWN_TOKENS)), len(label.reading.targets)
        return f"{right} of {tokens} tokens guessed, perplexity {perplexity(label.reading.loss, tokens):.3g}"


def _hits(answer: Guesses, gold: Any) -> list[bool]:
    """Against the text, or against another model's guesses."""
    ours = answer.reading
    if gold == OWN_TOKENS or gold.reading.targets == ours.targets:
        return [mine == other for mine, other in zip(ours.guesses, gold.reading.guesses if gold else ours.targets)]
    return [guess == gold.by_place[place] for place, guess in answer.by_place.items() if place in gold.by_place]

"""A text for a text, from an encoder and a decoder: translation, summaries and the like."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from sacrebleu import BLEU
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForSeq2SeqLM

from hf_distill.data.inputs import Columns
from hf_distill.data.table import Row, Table
from hf_distill.errors import DistillError
from hf_distill.exchanges import Exchange
from hf_distill.languages import languages_of, start_ids
from hf_distill.serving.decoders.base import Array, Decoder
from hf_distill.tasks.base import Batch, real_tokens
from hf_distill.tasks.base.generating import SCORED, Generating, perplexity
from hf_distill.tasks.base.reading import Number, Reader
from hf_distill.tasks.base.token_batches import TokenCollator
from hf_distill.tasks.base.training import Example, label_of
from hf_distill.texts import UNSPACED

ORDERS = 4


class Seq2Seq(Generating):
    name, pipeline_tag = "seq2seq", "text-generation"
    model_class, head = AutoModelForSeq2SeqLM, "Seq2SeqLM"
    main_metric, metrics = "bleu", ("bleu", "perplexity")
    defaults = {**Generating.defaults, "per_device_train_batch_size": 32}  # noqa: RUF012

    def serving_settings(self, model: Any, processor: Any, max_length: int | None) -> dict[str, Any]:
        settings = super().serving_settings(model, processor, max_length) | {"start_ids": start_ids(model)}
        return settings | ({"languages": pair} if (pair := languages_of(model)) else {})

    def reader(self, table: Table, columns: Columns, labels: Sequence[str], number: Number) -> Reader:
        def example(row: Row, value: Any) -> tuple[Any, Any]:
            exchange = Exchange(*value).as_prompt
            return tuple(exchange), self.gold(exchange)

        return example

    def gold(self, exchange: Exchange) -> Any:
        return exchange.completion or None

    def check_example(self, example: Example) -> None:
        if "input_ids" in example and label_of(example) is None:
            raise DistillError("A tokenized row needs its target as `labels`. Add those, or give the rows as text.")

    def collator(self, processor: Any) -> Any:
        return TokenCollator(processor, labels_are_inputs=False)

    def forward(self, model: Any, module: Any, inputs: Batch, names: frozenset[str] | None, **options: Any) -> Any:
        shifted = functional.pad(inputs[SCORED][:, :-1].clamp(min=0), (1, 0), value=start_ids(module)[0])
        return super().forward(model, module, {**inputs, "decoder_input_ids": shifted}, names, **options)

    def state_mask(self, inputs: Batch) -> Tensor:
        return self.output_mask(inputs)

    def prompts(self, batch: Batch) -> list[list[int]]:
        return [ids[real].tolist() for ids, real in zip(batch["input_ids"], real_tokens(batch))]

    def continued(self, prompt: list[int], written: list[int], settings: Mapping[str, Any]) -> Example:
        return {"input_ids": prompt, "labels": settings["start_ids"][1:] + written}

    def decide(self, decoder: Decoder, outputs: Sequence[Any]) -> list[Any]:
        return list(outputs)

    def as_gold(self, answer: Any) -> Any:
        return answer.written

    def tally(self, answers: Sequence[Any], gold: Sequence[Any], classes: Sequence[str]) -> Array:
        """BLEU's counts (Papineni et al. 2002, as sacreBLEU takes them), and the loss with its tokens."""
        is_unspaced = any(re.search(f"[{UNSPACED}]", text) for text in gold)
        bleu = BLEU(tokenize="zh" if is_unspaced else None, effective_order=True, force=True)
        # That tokenizer splits Chinese alone, and would take a whole clause of Thai for one word.
        spaced = partial(re.compile(f"[{UNSPACED}]").sub, r" \g<0> ")
        found = [bleu.sentence_score(spaced(each.written), [spaced(text)]) for each, text in zip(answers, gold)]
        return np.array(
            [
                (*each.counts, *each.totals, each.sys_len, each.ref_len, answer.loss, len(answer.targets))
                for each, answer in zip(found, answers)
            ]
        )

    def scores(self, tallies: Array, weights: Array) -> dict[str, float]:
        *counts, loss, tokens = (weights @ tallies).tolist()
        return {"bleu": _bleu(counts), "perplexity": perplexity(loss, tokens)}

    def errors(self, tallies: Array) -> Array:
        return 1 - np.array([_bleu(row[:-2]) for row in tallies.tolist()])

    def show(self, label: Any, value: Any, decoder: Decoder) -> str:
        return label if isinstance(label, str) else label.written

    def quoted(self, value: Any) -> Any:
        return value[0]


def _bleu(counts: Sequence[float]) -> float:
    *grams, written, wanted = map(round, counts)
    if not (written or wanted):
        return 1.0
    found = BLEU.compute_bleu(grams[:ORDERS], grams[ORDERS:], written, wanted, "exp", effective_order=True)
    return min(1.0, found.score / 100)

"""The tokens behind masks. A text is its own label, and a scored one has the ids that were masked in it."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForMaskedLM, DataCollatorForTokenClassification

from hf_distill.calling import call, input_names
from hf_distill.data.inputs import Columns
from hf_distill.data.table import Table
from hf_distill.errors import DistillError
from hf_distill.losses.logits import NO_LABEL
from hf_distill.serving.decoders.base import Array, Decoder
from hf_distill.serving.windows import characters, own_tokens
from hf_distill.tasks.base import Batch, Task
from hf_distill.tasks.base.modelling import CHECKED_TEXTS, pipeline_call
from hf_distill.tasks.base.reading import Number, Reader
from hf_distill.tasks.base.training import Example, label_of
from hf_distill.texts import parts, word_spans

POSITIONS = "masked_positions"
"""For each example, where its scored tokens are, padded with -1. Logits and labels have this shape."""
SHARE_MASKED = 0.15
HIDDEN, SWAPPED = 0.8, 0.1
"""The shares of the chosen tokens that become the mask, and a random token. The rest stay as they are."""


class MaskedLM(Task):
    name, pipeline_tag = "masked-lm", "fill-mask"
    model_class, head = AutoModelForMaskedLM, "MaskedLM"
    learns_without_labels = is_scored_otherwise = True
    usual_length, shares_tokens = 128, True
    soft_unit, derived_keys = "label", (POSITIONS,)
    main_metric, metrics = "accuracy", ("accuracy", "perplexity")
    edits = ()
    defaults = {"temperature": 1.0}  # noqa: RUF012

    def can_serve(self, processor: Any) -> bool:
        return super().can_serve(processor) and processor.mask_token_id is not None

    def serving_settings(self, model: Any, processor: Any, max_length: int | None) -> dict[str, Any]:
        masks = {"mask_token": processor.mask_token, "mask_token_id": processor.mask_token_id}
        return super().serving_settings(model, processor, max_length) | masks

    def served(self, model: Any, inputs: Mapping[str, Tensor], settings: Mapping[str, Any]) -> dict[str, Tensor]:
        masked = inputs["input_ids"] == settings["mask_token_id"]
        with _projecting(model, lambda states: states[masked]) as narrowed:
            logits = call(model, inputs, input_names(model))["logits"]
        return {"logits": logits if narrowed else logits[masked]}

    def checked_batches(self, decoder: Decoder) -> Sequence[Sequence[Any]]:
        mask = decoder.settings["mask_token"]
        return [[f"{mask} {' '.join(parts(text))} {mask}" for text in batch] for batch in CHECKED_TEXTS]

    def example_call(self, location: str, record: Mapping[str, Any]) -> tuple[str, str]:
        text = json.dumps(f"The capital of France is {record.get('serving', {}).get('mask_token', '[MASK]')}.")
        return pipeline_call(self.pipeline_tag, location, text), text

    def find_labels(self, tables: Sequence[Table], texts: Sequence[str], named: str | None) -> tuple[str, ...]:
        return ()

    def suits(self, table: Table, labels: Sequence[str]) -> bool:
        return True

    def reader(self, table: Table, columns: Columns, labels: Sequence[str], number: Number) -> Reader:
        return lambda row, text: (" ".join(parts(text)), ())

    def as_scored(self, rows: Sequence[tuple[Any, Any]], decoder: Decoder, processor: Any) -> Iterable[tuple[Any, Any]]:
        """Every model gets the same masks: 15% of the words, each as many masks as it has tokens."""
        random, limit = np.random.default_rng(0), decoder.settings["max_length"]
        return (piece for text, _ in rows for piece in _masked_pieces(text, processor, limit, random))

    def encode(self, inputs: list[Any], gold: list[Any], decoder: Decoder, processor: Any) -> dict[str, Any]:
        """A long text makes several rows. Scored rows keep the masks that they have."""
        limit = decoder.settings["max_length"]
        encoded = dict(processor(inputs, truncation=True, max_length=limit, return_overflowing_tokens=not any(gold)))
        encoded.pop("overflow_to_sample_mapping", None)
        if any(gold):
            rows = zip(encoded["input_ids"], map(iter, gold))
            mask = processor.mask_token_id
            encoded["labels"] = [
                [next(hidden, NO_LABEL) if each == mask else NO_LABEL for each in ids] for ids, hidden in rows
            ]
        return encoded | {"length": list(map(len, encoded["input_ids"]))}

    def suits_example(self, example: Example) -> bool:
        """Labels are the tokens themselves, or stand where the mask does. Tags are neither."""
        if not isinstance(label := label_of(example), list):
            return label is None
        scored = [
            (int(token), wanted) for token, wanted in zip(example.get("input_ids", ()), label) if wanted != NO_LABEL
        ]
        return len({token for token, wanted in scored if token != wanted}) <= max(1, len(scored) // 2)

    def collator(self, processor: Any) -> Any:
        return DataCollatorForTokenClassification(processor)

    def varies(self, args: Any, example: Example) -> bool:
        return True

    def varied(self, example: Example, random: np.random.Generator, processor: Any, training: bool) -> Example:
        """BERT's masking, with a fixed share of each row, so that rows of one length have as many logits."""
        if NO_LABEL in (label_of(example) or ()):  # masked already
            return example
        ids = np.array(example["input_ids"])
        candidates = np.flatnonzero(~np.isin(ids, [*{*processor.all_special_ids} - {processor.unk_token_id}]))
        chosen = random.permutation(candidates)[: max(1, round(SHARE_MASKED * len(candidates)))]
        labels, draws = np.full(len(ids), NO_LABEL), random.random(len(chosen))
        labels[chosen] = ids[chosen]
        others = np.where(draws < HIDDEN + SWAPPED, random.integers(len(processor), size=len(chosen)), ids[chosen])
        ids[chosen] = np.where(draws < HIDDEN, processor.mask_token_id, others)
        plain = {name: each.tolist() if hasattr(each, "tolist") else each for name, each in example.items()}
        return {**plain, "input_ids": ids.tolist(), "labels": labels.tolist()}

    def check_labels(self, labels: Tensor, model: Any) -> None:
        if labels.ndim != 2:
            raise DistillError("A masked LM has a label for each token. Drop the column, or name another `task`.")

    def derived(self, batch: Batch) -> dict[str, Tensor]:
        if "labels" not in batch:
            raise DistillError(
                "The batch has no masks. Leave data_collator out, or use DataCollatorForLanguageModeling."
            )
        scored = batch["labels"] != NO_LABEL
        order = (~scored).byte().argsort(dim=1, stable=True)[:, : max(1, int(scored.sum(1).max()))]
        return {POSITIONS: order.masked_fill(~scored.gather(1, order), -1)}

    def forward(self, model: Any, module: Any, inputs: Batch, names: frozenset[str] | None, **options: Any) -> Any:
        positions = inputs[POSITIONS].clamp(min=0)[..., None]
        others = {name: value for name, value in inputs.items() if name != POSITIONS}
        with _projecting(module, lambda states: states.take_along_dim(positions, 1)) as narrowed:
            outputs = call(model, others, names, **options)
        if not narrowed:
            outputs["logits"] = outputs["logits"].take_along_dim(positions, 1)
        return outputs

    def output_mask(self, inputs: Batch) -> Tensor | None:
        return inputs[POSITIONS] >= 0

    def labels(self, batch: Batch) -> Tensor:
        if (positions := batch.get(POSITIONS)) is None:
            return batch["labels"]
        return batch["labels"].gather(1, positions.clamp(min=0)).masked_fill(positions < 0, NO_LABEL)

    def reported_labels(self, batch: Batch) -> list[Tensor]:
        return [self.labels(batch)]

    def kept(self, outputs: Any, gold: Sequence[Any]) -> Any:
        """The likeliest token for each mask, and the loss of the true ones."""
        kept = []
        for logits, ids in zip(outputs, gold):
            scores = torch.from_numpy(logits).log_softmax(-1)[: len(ids or ())]
            loss = -scores[range(len(scores)), list(ids or ())[: len(scores)]].sum()
            kept.append((tuple(logits.argmax(-1).tolist()), loss.item()))
        return kept

    def decide(self, decoder: Decoder, outputs: Sequence[Any]) -> list[Any]:
        return list(outputs)

    def as_gold(self, answer: Any) -> Any:
        return answer[0]

    def tally(self, answers: Sequence[Any], gold: Sequence[Any], classes: Sequence[str]) -> Array:
        """The masks that were guessed, all masks, and their loss."""
        hits = [[ours == theirs for ours, theirs in zip(ids, label)] for (ids, _), label in zip(answers, gold)]
        return np.array([(sum(each), len(each), loss) for each, (_, loss) in zip(hits, answers)])

    def scores(self, tallies: Array, weights: Array) -> dict[str, float]:
        right, masks, loss = (weights @ tallies).tolist()
        return {"accuracy": right / max(masks, 1), "perplexity": float(np.exp(loss / max(masks, 1)))}

    def errors(self, tallies: Array) -> Array:
        return tallies[:, 1] - tallies[:, 0]

    def show(self, label: Any, value: Any, decoder: Any) -> str:
        return ", ".join(
            decoder.vocabulary.piece(token).strip() for token in (label[0] if isinstance(label[0], tuple) else label)
        )


@contextmanager
def _projecting(model: Any, pick: Callable[[Tensor], Tensor]) -> Iterator[list[bool]]:
    """The projection to the vocabulary gets the picked states alone. The list tells whether the model called it."""
    narrowed: list[bool] = []

    def narrow(_module: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        narrowed.append(True)
        return pick(inputs[0]), *inputs[1:]

    projection = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    with (projection if isinstance(projection, torch.nn.Linear) else torch.nn.Identity()).register_forward_pre_hook(
        narrow
    ):
        yield narrowed


def _masked_pieces(text: str, tokenizer: Any, limit: int, random: np.random.Generator) -> Iterator[tuple[str, Any]]:
    text = text.replace(tokenizer.mask_token, " ")
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    ids = encoded["input_ids"]
    words, first = own_tokens(word_spans(text), characters(encoded["offset_mapping"], encoded.tokens(), text))
    ends, pieces = np.append(first[1:], len(ids)), first // (limit * 7 // 8)  # room for the last word's other tokens
    for piece in np.split(np.arange(len(words)), np.flatnonzero(np.diff(pieces)) + 1) if len(words) else ():
        masked, hidden, done = "", [], words[piece[0], 0]
        for word in np.sort(random.permutation(piece)[: max(1, round(SHARE_MASKED * len(piece)))]):
            masked += text[done : words[word, 0]] + tokenizer.mask_token * (ends[word] - first[word])
            hidden += ids[first[word] : ends[word]]
            done = words[word, 1]
        yield masked + text[done : words[piece[-1], 1]], tuple(hidden)

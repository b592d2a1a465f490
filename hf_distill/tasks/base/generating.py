"""What the tasks that generate text share. Their logits are `TokenLogits`, and each scored token is a label."""

import json
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hf_distill.calling import call, input_names, length_limit
from hf_distill.compat import rope_settings
from hf_distill.data.columns import holds, matching_column
from hf_distill.data.inputs import Columns
from hf_distill.data.rows import Rows
from hf_distill.data.table import Table
from hf_distill.data.token_labels import is_cell
from hf_distill.errors import DistillError, listed
from hf_distill.exchanges import ASSISTANT, Exchange
from hf_distill.heads import Head
from hf_distill.language_models import projection, with_lazy_logits, write
from hf_distill.languages import set_languages
from hf_distill.losses.chunked import Mixture, TokenLogits
from hf_distill.losses.logits import NO_LABEL, cross_entropy
from hf_distill.losses.registry import Loss
from hf_distill.serving.chat import render
from hf_distill.serving.generating import NO_TOKEN
from hf_distill.tasks.base import Batch, Outputs, Task, Unit
from hf_distill.tasks.base.reading import Number, Reader
from hf_distill.tasks.base.token_batches import padding_id
from hf_distill.tasks.base.training import Example, label_of

SCORED = "scored_targets"
"""For each position of the outputs, a number that is `NO_LABEL` where nothing is scored."""
SAMPLED = "is_sampled"
"""For each example, whether its tokens are the student's own, and so no gold labels."""
EXCHANGE = "exchange"
"""The column in which a run hands its rows to the trainer."""
ROWS_TRIED = 32


class Generating(Task):
    generates = learns_without_labels = takes_any_texts = shares_tokens = True
    identity, usual_length, processor_needed = slice(0, 1), 512, "fast tokenizer"
    soft_unit, soft_losses = "label", ("kl", "reverse_kl", "jsd")
    unsuited_losses = ("attention_mse", "attention_kl", "minilm", "pkd")
    derived_keys, own_keys = (SCORED,), (SAMPLED, "decoder_input_ids", "decoder_attention_mask")
    edits = ()
    defaults = {"temperature": 1.0, "per_device_train_batch_size": 8, "hidden_weight": 0.0}  # noqa: RUF012

    @property
    def output_names(self) -> tuple[str, ...]:
        return ("logits",)

    def fits(self, head: Head) -> bool:
        return head.kind == self.head

    def untrained(self, model: Any) -> list[str]:
        """Loading a large model again to compare it takes long, and one that was stored with this head has it."""
        return [] if type(model).__name__ in (model.config.architectures or ()) else super().untrained(model)

    def rebuild(self, model: Any, config: Any) -> Any:
        fresh = super().rebuild(model, config)
        fresh.generation_config.update(**model.generation_config.to_diff_dict())
        if model.get_output_embeddings().weight is not model.get_input_embeddings().weight:  # whatever its config says
            head = fresh.get_output_embeddings()
            head.weight = torch.nn.Parameter(head.weight.detach().clone())
        return fresh

    def can_serve(self, processor: Any) -> bool:
        return processor is not None and processor.is_fast

    def serving_settings(self, model: Any, processor: Any, max_length: int | None) -> dict[str, Any]:
        config, ends = model.config.get_text_config(), model.generation_config.eos_token_id
        stops = [processor.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        # The exported graph has one mask for all layers, so it ends where a sliding window would start to move.
        slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
        window = getattr(config, "sliding_window", None) if slides else None
        context = length_limit(model, processor, min(filter(None, [window, _rescaled_at(config)]), default=None))
        settings: dict[str, Any] = super().serving_settings(model, processor, max_length) | {
            "max_length": min(context, max_length or self.usual_length or context),
            "context": context,
            "pad_token_id": padding_id(processor),
            "segment_ids": False,
            "start_ids": [],
            "chat_template": processor.get_chat_template() if processor.chat_template else None,
            "special_tokens": {name: each for name, each in processor.special_tokens_map.items() if each},
        }
        stops += _end_of_turn(settings, processor)
        return settings | {"stop_ids": [each for each in dict.fromkeys(stops) if each is not None]}

    def settle(self, student: Any, processor: Any) -> None:
        set_languages([(student, processor)])
        settings = self.serving_settings(student, processor, None)
        if settings["chat_template"]:  # so that transformers stops the saved student where `Predictor` does
            student.generation_config.eos_token_id = settings["stop_ids"]

    def served(self, model: Any, inputs: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Tensor]:
        prompts = {name: inputs[name] for name in ("input_ids", "attention_mask")}
        if (sampling := inputs.get("sampling")) is not None:
            seed = None if sampling.seed is None else sampling.seed + inputs["numbers"][0]
            tokens = write(model, prompts, replace(sampling, seed=seed), settings)
            return {"tokens": tokens, "losses": 0 * tokens}
        logits = self.logits(model, inputs)
        found = logits.map(
            lambda each, gold: torch.stack([each.argmax(-1), cross_entropy(each, gold)], -1), self.labels(inputs)
        )
        return {"tokens": found[..., 0].where(logits.scored, NO_TOKEN), "losses": found[..., 1]}

    def logits(self, model: Any, batch: Batch) -> TokenLogits:
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask")} | self.derived(batch)
        return self.forward(model, model, inputs, input_names(model))["logits"]

    def example_call(self, location: str, record: Mapping[str, Any]) -> tuple[str, str]:
        is_chat = record.get("serving", {}).get("chat_template")
        prompt = json.dumps([{"role": "user", "content": "Hello"}] if is_chat else "prompt")
        encode = (
            f"tokenizer.apply_chat_template({prompt}, add_generation_prompt=True" if is_chat else f"tokenizer({prompt}"
        )
        loader = self.model_class.__name__
        code = (
            f"from transformers import {loader}, AutoTokenizer\n\n"
            f'model = {loader}.from_pretrained("{location}")\n'
            f'tokenizer = AutoTokenizer.from_pretrained("{location}")\n'
            f'inputs = {encode}{", return_dict=True" * bool(is_chat)}, return_tensors="pt")\n'
            "tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0])"
        )
        return code, prompt

    def columns_in(self, table: Table, columns: Columns) -> Columns:
        """A split may have prompts alone."""
        first, *others = columns.texts
        found = replace(columns, texts=(first,)).in_table(table)
        return replace(found, texts=(*found.texts, *(matching_column(table, name) or name for name in others)))

    def find_labels(self, tables: Sequence[Table], texts: Sequence[str], named: str | None) -> tuple[str, ...]:
        table = tables[0]
        if len(texts) == 1 and (
            unread := [each for each in table.columns if each not in texts and holds(table, each, _is_prose)]
        ):
            raise DistillError(
                f"The completions of {table.name} could be in {listed(unread)}. Name them with --text_pair_column, or "
                "pass --label_column none to have the teacher write them."
            )
        return tuple(texts[1:])

    def suits(self, table: Table, labels: Sequence[str]) -> bool:
        return True

    def reader(self, table: Table, columns: Columns, labels: Sequence[str], number: Number) -> Reader:
        return lambda row, value: (value, self.gold(Exchange(*value)))

    @abstractmethod
    def gold(self, exchange: Exchange) -> Any:
        """None if it has nothing to be scored on."""

    def arranged(self, rows: Rows, decoder: Any, processor: Any, scored: bool) -> Rows:
        """What the model cannot read is refused now; a trainer reads its own rows before it takes a step.

        Rows that are scored need no soft labels.
        """
        for value, _ in rows if scored else rows[:ROWS_TRIED]:
            try:
                decoder.feeder.lines(Exchange(*value))
            except DistillError as error:
                raise DistillError(f"{error} The row starts {' '.join(self.quoted(value))!r:.100}.") from error
        if not scored:
            return rows
        return rows.rewritten(
            ((tuple(Exchange(*each)._replace(soft_label="")), gold) for each, gold in rows), self.identity
        )

    def encode(self, inputs: list[Any], gold: list[Any], decoder: Any, processor: Any) -> dict[str, Any]:
        """The trainer tokenizes them, since its teacher may have to complete them first."""
        return {EXCHANGE: inputs, "length": [len(each[0]) + len(each[1]) for each in inputs]}

    def count_encoded(self, inputs: list[Any], gold: list[Any], decoder: Any, processor: Any) -> int:
        return sum(len(decoder.feeder.lines(Exchange(*each))) or 1 for each in inputs)

    def suits_example(self, example: Example) -> bool:
        return not isinstance(label_of(example), int | float)

    def check_example(self, example: Example) -> None:
        if example.keys() & {"position_ids", "seq_lengths"}:
            raise DistillError(
                "The rows seem packed, and their examples would see each other. Give one example for each row: "
                "the trainer packs them itself."
            )

    def check_labels(self, labels: Tensor, model: Any) -> None:
        if labels.ndim != 2:
            raise DistillError("A language model has a label for each token. Drop the column, or name another `task`.")

    def repeats_batches(self, args: Any) -> bool:
        return not args.on_policy and (args.max_steps > 0 or args.num_train_epochs > 1)

    def derived(self, batch: Batch) -> dict[str, Tensor]:
        if "labels" not in batch:
            raise DistillError("The batch has no labels. Leave data_collator out, or use one that makes them.")
        return {SCORED: self.labels(batch)}

    def forward(self, model: Any, module: Any, inputs: Batch, names: frozenset[str] | None, **options: Any) -> Any:
        others = {name: value for name, value in inputs.items() if name != SCORED}
        run = partial(call, model, others, names, use_cache=False, **options)
        return with_lazy_logits(run, module, inputs[SCORED] != NO_LABEL)

    def output_mask(self, inputs: Batch) -> Tensor:
        return inputs[SCORED] != NO_LABEL

    def unit_masks(self, batch: Batch, real_examples: Tensor | None = None) -> dict[Unit, Tensor]:
        masks = super().unit_masks(batch, real_examples)
        return masks | {"token": masks["label"]}

    def compact(self, outputs: Outputs) -> Outputs:
        return {**outputs, "logits": outputs["logits"].states}

    def expander(self, model: Any, dtype: torch.dtype) -> Callable[[Tensor, Batch], Any]:
        def expand(states: Tensor, batch: Batch) -> TokenLogits:
            scored = self.output_mask(batch).to(states.device)
            return TokenLogits(states, scored, projection(model, dtype), model.config.get_text_config().vocab_size)

        return expand

    def predictions(self, outputs: Outputs, batch: Batch) -> list[Tensor]:
        """The likeliest token at each scored position."""
        logits = outputs["logits"]
        return [logits.map(lambda each: each.argmax(-1)).masked_fill(~logits.scored, NO_LABEL)]

    def soft_loss(self, loss: Loss, student: Outputs, teacher: Outputs, batch: Batch, **known: Any) -> Tensor:
        """The hard term comes out of the same pass, so that the logits are not built again for it."""
        logits, targets = student["logits"], teacher["logits"]
        gold = self.labels(batch)[logits.scored]

        def both(own: Tensor, part: slice) -> Tensor:
            return torch.stack([loss(*targets.beside(own, part), **known), cross_entropy(own, gold[part])], -1)

        soft, logits.gold_losses = logits.map_parts(both).unbind(-1)
        return soft

    def hard_loss(self, student: Outputs, batch: Batch, smoothing: float, class_weights: Tensor | None) -> Tensor:
        losses = (logits := student["logits"]).gold_losses
        if losses is None or smoothing:
            losses = logits.map(partial(cross_entropy, smoothing=smoothing), self.labels(batch))
        return losses * ~batch[SAMPLED][:, None] if SAMPLED in batch else losses

    def mix(self, outputs: Sequence[Any], weights: Sequence[float], temperature: float) -> Any:
        return Mixture(outputs, weights, temperature)

    @abstractmethod
    def prompts(self, batch: Batch) -> list[list[int]]:
        """What the student is to go on from, for each example."""

    @abstractmethod
    def continued(self, prompt: list[int], written: list[int], settings: Mapping[str, Any]) -> Example:
        """A training example that scores what was written."""

    def quoted(self, value: Any) -> Any:
        return Exchange(*value).in_words()


def _is_prose(cell: Any) -> bool:
    return isinstance(cell, str) and (cell.count(" ") > 1 or not cell.isascii()) and not is_cell(cell)


def _rescaled_at(config: Any) -> int | None:
    """Where LongRoPE changes its frequencies, which makes every cached key stale."""
    rope = rope_settings(config)
    if rope.get("rope_type", rope.get("type")) != "longrope":
        return None
    name = "original_max_position_embeddings"
    return rope.get(name) or getattr(config, name, None)


def _end_of_turn(settings: Mapping[str, Any], tokenizer: Any) -> list[int]:
    """A base model may have a chat template, and still not stop at the token with which that ends an answer."""
    chat = [{"role": "user", "content": "Hello"}, {"role": ASSISTANT, "content": (answer := "Goodbye")}]
    try:
        after = render(settings, chat, False).rpartition(answer)[2]
    except DistillError:  # a model for plain text, or one whose template wants more
        return []
    special = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    return [each for each in tokenizer.encode(after, add_special_tokens=False) if each in special][:1]


def perplexity(loss: float, tokens: float) -> float:
    return float(np.exp(min(loss / max(tokens, 1), 700)))

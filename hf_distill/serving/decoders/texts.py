"""The text that a language model writes, and how well it guesses a given one."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from hf_distill.errors import DistillError
from hf_distill.exchanges import Exchange, is_message
from hf_distill.serving import generating
from hf_distill.serving.decoders.base import Array, Decoder, Run, TopK, strings
from hf_distill.serving.sequences import Ids, Line, Sampling, Sequences, Translations
from hf_distill.texts import Input


class Written(NamedTuple):
    text: str
    ended: bool
    """Whether the model stopped by itself."""


class Reading(NamedTuple):
    """A model on the scored tokens of one exchange."""

    targets: Ids
    guesses: Ids
    loss: float
    written: str = ""
    """What it writes from the prompt alone, where the task is scored by that."""


class TextDecoder(Decoder):
    reads, output_names = "exchanges", ("tokens", "losses")
    generates = in_windows = True
    inputs_at_a_time = 256
    options = ("max_new_tokens", "temperature", "top_p", "seed")

    def make_feeder(self, tokenizer: str | None) -> Any:
        return Sequences(str(tokenizer), self.settings)

    def is_one_input(self, inputs: Any) -> bool:
        is_chat = isinstance(inputs, Sequence) and bool(inputs) and is_message(inputs[0])
        return is_chat or super().is_one_input(inputs)

    def accept(self, value: Any) -> Input:
        if isinstance(value, tuple) and len(value) == len(Exchange._fields) and isinstance(value[0], str):
            return Exchange(value[0], form=value[2])  # a table's row
        if isinstance(value, Mapping):
            value = next((value[key] for key in ("messages", "prompt", "text") if key in value), value)
        if not (isinstance(value, Sequence) and value and is_message(value[0])):
            return Exchange(strings(value, ["prompt"], [1], "a prompt, or a chat as a list of messages")[0])
        if (chat := Exchange.of_chat(value)).completion:
            raise DistillError("The chat ends with the assistant's message. End it with the one to be answered.")
        return chat

    def leaves_a_part_unread(self, value: Any) -> bool:
        return bool(self.feeder.loses_its_start(as_exchange(value)))

    def flattened(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return [as_exchange(each).prompt for each in inputs]

    def outputs(self, inputs: Sequence[Any], run: Run) -> Any:
        lines = [self.feeder.lines(as_exchange(each)) for each in inputs]
        found, readings = iter(run([line for own in lines for line in own])), []
        # A language's code is given to the model, and a teacher of many could not guess it.
        given = len(self.settings["start_ids"]) - 1 if "languages" in self.settings else 0
        for own in lines:
            guesses, losses = np.hstack([np.zeros((2, 0)), *islice(found, len(own))])[:, given:]
            targets = [token for line in own for token in self.feeder.targets(line)][given:]
            readings.append(Reading(targets, guesses.astype(int).tolist(), float(losses.sum())))
        return readings

    def write(self, inputs: Sequence[Any], sampling: Sampling, run: Run) -> list[Written]:
        """From each input's opening, which loses its start if it is too long."""
        prompts = (self.feeder.prompt(as_exchange(each).opening) for each in inputs)
        return self._written([self.feeder.shortened(each, sampling.max_new_tokens) for each in prompts], sampling, run)

    def respond(self, inputs: Sequence[Any], run: Run, top_k: TopK, **options: Any) -> Any:
        sampling = Sampling(top_k=top_k if isinstance(top_k, int) else None, **options)
        prompts, context = list(map(self.feeder.prompt, inputs)), self.settings["context"]
        if not self.settings["start_ids"] and (longest := max(map(len, prompts))) >= context:
            raise DistillError(f"A prompt has {longest:,} tokens, and the model's limit is {context:,}. Shorten it.")
        return self.answers(inputs, self._written(prompts, sampling, run), top_k)

    def _written(self, prompts: Sequence[Ids], sampling: Sampling, run: Run) -> list[Written]:
        texts, lines = [], [Line(ids, None, sampling, number) for number, ids in enumerate(prompts)]
        for prompt, found in zip(prompts, run(lines)):
            tokens = found[0].astype(int).tolist()
            ended = tokens[-1] in self.settings["stop_ids"]
            texts.append(Written(self.feeder.spelt(prompt, tokens[: len(tokens) - ended]), ended))
        return texts

    def on_session(self, session: Any, feed: Mapping[str, Any]) -> Sequence[Array]:
        if "labels" in feed:
            return generating.score(session, feed, self.settings)
        return (tokens := generating.generate(session, feed, self.settings)), 0 * tokens

    def by_row(self, outputs: Sequence[Array], rows: Sequence[Any]) -> Iterable[Array]:
        return (row[:, row[0] != generating.NO_TOKEN] for row in np.stack(outputs, 1))

    def answers(self, inputs: Sequence[Any], outputs: Any, top_k: TopK) -> Any:
        return [{"generated_text": each.text, "finished": each.ended} for each in outputs]

    def columns(self, top_k: int) -> list[str]:
        return ["generated_text", "finished"]

    def cells(self, answer: Any) -> list[Any]:
        return list(answer.values())


class TranslationDecoder(TextDecoder):
    in_windows = False

    def make_feeder(self, tokenizer: str | None) -> Any:
        return Translations(str(tokenizer), self.settings)

    def outputs(self, inputs: Sequence[Any], run: Run) -> Any:
        exchanges = [as_exchange(each).as_prompt for each in inputs]
        written = self.write(exchanges, Sampling(self.settings["max_length"]), run)
        return [each._replace(written=text) for each, (text, _) in zip(super().outputs(exchanges, run), written)]


def as_exchange(value: Any) -> Exchange:
    return Exchange(value) if isinstance(value, str) else Exchange(*value)

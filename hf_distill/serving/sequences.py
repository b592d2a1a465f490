"""From an exchange to a language model's tokens and labels. Training and serving both use this."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import numpy as np

from hf_distill.errors import DistillError
from hf_distill.exchanges import ASSISTANT, CHAT, TEXT, Exchange
from hf_distill.serving.chat import render
from hf_distill.serving.tokenizing import Tokens, Vocabulary

UNSCORED = -100
LONGEST_CHAT = 32_768
"""In tokens, unless the model reads more. Each turn renders all before it, so the time grows with their square."""
type Ids = list[int]


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 128
    temperature: float = 0.0
    """0 takes the likeliest token."""
    top_p: float = 1.0
    top_k: int | None = None
    seed: int | None = None
    never_stops: bool = False
    """For timing, in which every model must write as much."""

    def __post_init__(self) -> None:
        if not (isinstance(self.max_new_tokens, int) and self.max_new_tokens > 0):
            raise DistillError(f"max_new_tokens is {self.max_new_tokens!r}. Use a whole number of 1 or more.")
        if not (self.temperature >= 0 and 0 < self.top_p <= 1):
            raise DistillError("Use a sampling temperature of 0 or more, and a top_p above 0 and at most 1.")


@dataclass
class Line:
    """A row to score, with `labels` as transformers takes them, or one to go on from, with its `sampling`."""

    ids: Ids
    labels: Ids | None = None
    sampling: Sampling | None = None
    number: int = 0
    """Its place in the call, which with the seed decides its random numbers."""

    def __len__(self) -> int:
        return len(self.ids)


class Sequences(Tokens):
    """For a model that goes on from its prompt in one sequence."""

    pads_prompts_on_the_left = True

    def __init__(self, definition: str, settings: Mapping[str, Any]) -> None:
        super().__init__(definition, settings)
        self.vocabulary, self.stop_ids = Vocabulary(definition), settings["stop_ids"]
        self._first_ids = commonprefix([self.vocabulary.ids(text) for text in ("", "a")])  # noqa: RUF071
        self._adds_a_stop = any(token in self.stop_ids for token in self.vocabulary.ids("a")[-1:])

    def prompt(self, exchange: Exchange) -> Ids:
        if exchange.is_chat:
            return self.vocabulary.ids(render(self.settings, exchange.opening.messages, True), special=False)
        ids = self.vocabulary.ids(exchange.prompt)  # an end token that the user typed stays, as between turns
        return (ids[:-1] if self._adds_a_stop else ids) or self.stop_ids[:1] or [0]

    def shortened(self, prompt: Ids, new_tokens: int) -> Ids:
        lead, room = self._lead(prompt), self.max_length - min(new_tokens, self.max_length // 2)
        return lead + prompt[len(lead) :][len(lead) - room :]

    def lines(self, exchange: Exchange) -> list[Line]:
        """A long sequence makes several, in which each scored token is scored once."""
        return [line for whole in self._sequences(exchange) for line in self._windows(whole)]

    def targets(self, line: Line) -> Ids:
        """The tokens that are scored."""
        return [token for token in line.labels or () if token != UNSCORED]

    def spelt(self, prompt: Ids, written: Ids) -> str:
        """After the prompt, since some tokenizers drop the space that a text starts with."""
        before, whole = self.vocabulary.text(prompt), self.vocabulary.text(prompt + written)
        # Bytes that end within a character spoil the bytes before them, which may be the prompt's.
        return whole.removeprefix(before) if whole.startswith(before) else self.vocabulary.text(written)

    def feed(self, rows: Sequence[Line]) -> dict[str, Any]:
        left = rows[0].sampling is not None and self.pads_prompts_on_the_left
        ids = padded([row.ids for row in rows], UNSCORED, left)
        feed: dict[str, Any] = {
            "input_ids": np.where(ids < 0, self.settings["pad_token_id"], ids),
            "attention_mask": (ids >= 0).astype(np.int64),
        }
        if rows[0].sampling is None:
            return feed | {"labels": padded([row.labels or [] for row in rows], UNSCORED)}
        return feed | {"sampling": rows[0].sampling, "numbers": [row.number for row in rows]}

    def _lead(self, ids: Ids) -> Ids:
        """The token that starts every text. It stays when the start is cut off, as some models fail without it."""
        return list(self._first_ids) if ids[: len(self._first_ids)] == self._first_ids else []

    def _opened(self, text: str) -> Ids:
        """Without an end token, whether that was typed or the tokenizer adds it."""
        ids = self.vocabulary.ids(text)
        return ids[:-1] if ids[-1:] and ids[-1] in self.stop_ids else ids

    def _sequences(self, exchange: Exchange) -> Iterator[Line]:
        end = [] if exchange.unfinished else self.stop_ids[:1]
        if exchange.is_chat:
            yield from self._chat(exchange)
        elif exchange.form == TEXT:
            ids = self._opened(exchange.prompt) + end
            yield Line(ids, ids)
        elif exchange.completion:
            prompt = self.prompt(exchange)
            whole = self._opened(exchange.prompt + exchange.completion)
            completion = self._after(prompt, whole, exchange.completion) + end
            yield Line(prompt + completion, [UNSCORED] * len(prompt) + completion)

    def _chat(self, exchange: Exchange) -> Iterator[Line]:
        """One sequence, unless the template rewrites earlier turns, as when it drops their reasoning."""
        messages, ids, labels = exchange.messages, list[int](), list[int]()
        turns = [turn for turn, each in enumerate(messages) if turn and each["role"] == ASSISTANT]
        for turn in turns if exchange.form == CHAT else turns[-1:] * bool(exchange.completion):
            before = render(self.settings, messages[:turn], True)
            after = render(self.settings, messages[: turn + 1], False)
            prompt, whole = (self.vocabulary.ids(text, special=False) for text in (before, after))
            answer = self._after(prompt, whole, after[len(commonprefix([before, after])) :])  # noqa: RUF071
            # What a template writes after the token that ends a turn is never generated.
            stop = max((place for place, token in enumerate(answer) if token in self.stop_ids), default=len(answer))
            answer = answer[: stop if exchange.unfinished and turn == turns[-1] else stop + 1]
            if prompt[: len(ids)] != ids:
                yield Line(ids, labels)
                labels = []
            ids, labels = prompt + answer, labels + [UNSCORED] * (len(prompt) - len(labels)) + answer
            if len(ids) > max(LONGEST_CHAT, self.settings["context"]):
                break
        yield Line(ids, labels)

    def _after(self, prompt: Ids, whole: Ids, completion: str) -> Ids:
        """The prompt keeps the tokens that it has when it is served, even if one would reach into the completion."""
        joins_cleanly = whole[: len(prompt)] == prompt
        return whole[len(prompt) :] if joins_cleanly else self.vocabulary.ids(completion, special=False)

    def loses_its_start(self, exchange: Exchange) -> bool:
        return any(map(self._start, self._sequences(exchange)))

    def _start(self, whole: Line) -> int:
        """A prompt that leaves its completion too little room loses its start."""
        limit, first = self.max_length, next((at for at, each in enumerate(whole.labels or ()) if each != UNSCORED), 0)
        return max(0, min(len(whole) - limit + len(self._lead(whole.ids)), first - limit // 2)) * (len(whole) > limit)

    def _windows(self, whole: Line) -> Iterator[Line]:
        limit, labels, lead = self.max_length, whole.labels or [], self._lead(whole.ids)
        start, end = self._start(whole), 0
        while end < len(whole):
            before = lead if start else []
            end = start + limit - len(before)
            line = Line(before + whole.ids[start:end], [UNSCORED] * (len(before) + 1) + labels[start + 1 : end])
            start = end - 1
            if self.targets(line):
                yield line


class Translations(Sequences):
    """For a model that reads its prompt with an encoder."""

    pads_prompts_on_the_left = False

    def prompt(self, exchange: Exchange) -> Ids:
        if exchange.is_chat:
            raise DistillError("An encoder-decoder reads no chat. Give it prompts and completions as plain text.")
        return list(self.encode([exchange.prompt])[0].ids)

    def shortened(self, prompt: Ids, new_tokens: int) -> Ids:
        return prompt

    def lines(self, exchange: Exchange) -> list[Line]:
        prompt, is_marked = self.prompt(exchange), "languages" in self.settings
        labels = self.vocabulary.ids(exchange.completion, special=not is_marked)
        if is_marked:  # the tokenizer would mark it with the source's language
            labels = [*self.settings["start_ids"][1:], *labels, self.stop_ids[0]]
        labels = labels[: -1 if exchange.unfinished else None][: self.max_length]
        return [Line(prompt, labels)] if exchange.completion and labels else []

    def spelt(self, prompt: Ids, written: Ids) -> str:
        return self.vocabulary.text(written)


def padded(rows: Sequence[Sequence[int]], value: int, left: bool = False) -> Any:
    width = max(map(len, rows))
    array = np.full((len(rows), width), value, np.int64)
    for target, row in zip(array, rows):
        target[slice(width - len(row), None) if left else slice(len(row))] = row
    return array

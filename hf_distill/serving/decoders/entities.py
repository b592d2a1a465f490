"""Entities with their character offsets. A word has the tag of its first token."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from hf_distill.serving.decoders.base import Array, Decoder, Run, TopK, softmax, strings
from hf_distill.serving.windows import Window, cut_windows, own_tokens
from hf_distill.texts import Input, as_words

OUTSIDE = "O"


class Tagged(NamedTuple):
    text: str
    words: Array
    """The start and end of each."""
    logits: Array


class EntityDecoder(Decoder):
    """An input is a text, or the words of one."""

    reads = "words"
    in_windows = True

    def accept(self, value: Any) -> Input:
        texts = strings(value, ["text"], None, "a text, or a list of its words")
        return texts if isinstance(value, Sequence) and not isinstance(value, str) else texts[0]

    def flattened(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return [as_words(text)[0] for text in inputs]

    def windows(self, texts: Sequence[str]) -> Iterator[tuple[list[Window], Array]]:
        limit = self.feeder.max_length
        return (cut_windows(each, text, limit, limit // 4) for each, text in zip(self.feeder.encode(texts), texts))

    def outputs(self, inputs: Sequence[Any], run: Run) -> Any:
        worded = list(map(as_words, inputs))
        cuts = list(self.windows([text for text, _ in worded]))
        results, tagged = iter(run([window for windows, _ in cuts for window in windows])), []
        for (text, words), (windows, tokens) in zip(worded, cuts):
            logits, done = np.empty((len(tokens), len(self.labels)), np.float32), 0
            for window in windows:
                # Two windows part in the middle of their overlap, so that each token has context on both sides.
                skipped = max(0, done - window.part.start) // 2
                logits[window.part][skipped:], done = next(results)[window.body][skipped:], window.part.stop
            spans, first = own_tokens(words, tokens)
            tagged.append(Tagged(text, spans, logits[first]))
        return tagged

    def by_row(self, outputs: Sequence[Array], rows: Sequence[Any]) -> Iterable[Array]:
        return (logits[self.feeder.real(row)] for logits, row in zip(outputs[0], rows))

    def answers(self, inputs: Sequence[Any], outputs: Any, top_k: TopK) -> Any:
        answers = []
        for text, words, logits in outputs:
            scores, spans, found = softmax(logits).max(-1).tolist(), words.tolist(), []
            for kind, first, last in group_tags([self.labels[index] for index in logits.argmax(-1).tolist()]):
                start, end, score = spans[first][0], spans[last][1], sum(scores[first : last + 1]) / (last + 1 - first)
                found.append(
                    {"entity_group": kind, "score": score, "word": text[start:end], "start": start, "end": end}
                )
            answers.append(found)
        return answers

    def columns(self, top_k: int) -> list[str]:
        return ["entities"]

    def cells(self, answer: Any) -> list[Any]:
        return [answer]


def group_tags(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Each entity's type, first word and last word, from tags in the IOB1, IOB2, BIOES, BILOU or IO scheme."""
    entities: list[tuple[str, int, int]] = []
    open_kind = None
    for index, (prefix, kind) in enumerate(map(split_tag, tags)):
        if kind == open_kind and prefix in "IEL":
            entities[-1] = (kind, entities[-1][1], index)
        elif kind != OUTSIDE:
            entities.append((kind, index, index))
        open_kind = None if kind == OUTSIDE or prefix in "ELSU" else kind
    return entities


@cache
def split_tag(tag: str) -> tuple[str, str]:
    match = re.fullmatch(r"([BIESLU])[-_](.+)", tag, re.IGNORECASE)
    return (match[1].upper(), match[2]) if match else ("I", OUTSIDE if tag == OUTSIDE.lower() else tag)

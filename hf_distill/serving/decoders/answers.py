"""The span of a context that answers a question, or none."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hf_distill.serving.decoders.base import Array, Decoder, Prediction, Run, TopK, best_first, ranks, softmax, strings
from hf_distill.serving.samples import SAMPLE_PAIRS
from hf_distill.serving.windows import Window, cut_windows, first_tokens, last_tokens
from hf_distill.texts import Input, word_spans

LONGEST_ANSWER, OVERLAP = 30, 128
SMALLEST = 1e-30


class Reading(NamedTuple):
    context: str
    windows: list[tuple[Array, Array]]
    """For each, its tokens' characters, and their probabilities of starting and of ending the answer."""
    null_score: float
    """How sure the most doubtful window is that it holds no answer."""


class AnswerDecoder(Decoder):
    """`null_margin` in the settings is how far the log of "no answer" must lead. Without it, there always is one."""

    reads = "questions"
    output_names = ("start_logits", "end_logits")
    in_windows, tuned = True, ("null_margin",)
    inputs_at_a_time = 512
    options = ("handle_impossible_answer", "max_answer_len")

    def accept(self, value: Any) -> Input:
        return strings(value, ["question", "context"], [2], "a question and its context, as a pair or a dict")

    def samples(self) -> Sequence[Input]:
        return SAMPLE_PAIRS

    def windows(self, pairs: Sequence[Any]) -> Iterator[tuple[list[Window], Array]]:
        limit = self.feeder.max_length
        for encoding, (_, context) in zip(self.feeder.encode(pairs), pairs):
            yield cut_windows(encoding, context, limit, min(OVERLAP, limit // 2))

    def outputs(self, inputs: Sequence[Any], run: Run) -> Any:
        cuts = list(self.windows(inputs))
        results, readings = iter(run([window for windows, _ in cuts for window in windows])), []
        for (_, context), (windows, tokens) in zip(inputs, cuts):
            # The first token stands for no answer, and the question's tokens are out of the running.
            scores = [softmax(np.hstack([each[:, :1], each[:, window.body]])) for window, each in zip(windows, results)]
            parts = [(tokens[window.part], each[:, 1:]) for window, each in zip(windows, scores)]
            readings.append(Reading(context, parts, min(float(each[:, 0].prod()) for each in scores)))
        return readings

    def by_row(self, outputs: Sequence[Array], rows: Sequence[Any]) -> Iterable[Array]:
        return (both[:, self.feeder.real(row)] for both, row in zip(np.stack(outputs, 1), rows))

    def spans(self, reading: Reading, count: int, longest: int = LONGEST_ANSWER) -> list[Prediction]:
        """The likeliest answers, widened to whole words. Those that read the same add up."""
        found: dict[str, Prediction] = {}
        words = np.array(word_spans(reading.context), np.int64).reshape(-1, 2)
        for tokens, (starts, ends) in reading.windows:
            scores = (starts[:, None] * sliding_window_view(np.append(ends, [-1] * longest), longest)[:-1]).ravel()
            best = best_first(scores, 2 * count + 10)
            best = best[best // longest + best % longest < len(tokens)]
            spans = np.stack([tokens[best // longest, 0], tokens[best // longest + best % longest, 1]], 1)
            for first, last, score in zip(first_tokens(spans, words), last_tokens(spans, words), scores[best].tolist()):
                if first >= 0:
                    start, end = int(words[first, 0]), int(words[last, 1])
                    answer = {"score": 0.0, "start": start, "end": end, "answer": reading.context[start:end]}
                    found.setdefault(reading.context[start:end].lower(), answer)["score"] += score
        return sorted(found.values(), key=lambda answer: -answer["score"])[:count]

    def answers(
        self,
        inputs: Sequence[Any],
        outputs: Any,
        top_k: TopK,
        handle_impossible_answer: bool | None = None,
        max_answer_len: int = LONGEST_ANSWER,
    ) -> Any:
        margin = self.settings.get("null_margin")
        if handle_impossible_answer is not None:
            margin = (margin or 0.0) if handle_impossible_answer else None
        count, answers = 1 if top_k == "best" else top_k or 20, []
        for reading in outputs:
            spans = self.spans(reading, count, max_answer_len)
            if margin is not None or not spans:
                ahead = sum(null_lead(reading, span) <= (margin or 0) for span in spans)
                spans.insert(ahead, {"score": reading.null_score, "start": 0, "end": 0, "answer": ""})
            answers.append(spans[0] if top_k == "best" else spans[:count])
        return answers

    def columns(self, top_k: int) -> list[str]:
        return ranks(("prediction", "score", "start", "end"), top_k)

    def cells(self, answer: Any) -> list[Any]:
        spans = answer if isinstance(answer, list) else [answer]
        return [span[key] for span in spans for key in ("answer", "score", "start", "end")]


def null_lead(reading: Reading, span: Prediction) -> float:
    return math.log(max(reading.null_score, SMALLEST)) - math.log(max(span["score"], SMALLEST))

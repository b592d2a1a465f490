"""Numbers as the model gives them: a score, a score for each of a query's candidates, or a vector."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from hf_distill.errors import DistillError
from hf_distill.serving.decoders.base import Decoder, Run, TopK, best_first, strings
from hf_distill.serving.samples import SAMPLE_PAIRS
from hf_distill.texts import Input, parts


class ScoreDecoder(Decoder):
    minds_pairs = True

    def answers(self, inputs: Sequence[Any], outputs: Any, top_k: TopK) -> Any:
        """A model with several outputs has a list for a score."""
        return [{"score": scores[0] if len(scores) == 1 else scores} for scores in outputs.tolist()]

    def alone(self, answers: Any, top_k: TopK) -> Any:
        return answers

    def columns(self, top_k: int) -> list[str]:
        return ["prediction"]

    def cells(self, answer: Any) -> list[Any]:
        return [answer["score"]]


class RankDecoder(Decoder):
    """An input is a query and then its candidates."""

    reads = "candidates"
    inputs_at_a_time = 256

    def accept(self, value: Any) -> Input:
        wanted = "a query and a list of its candidates, as a pair or as a dict of 'query' and 'documents'"
        texts = [value.get("query"), value.get("documents")] if isinstance(value, Mapping) else value
        if isinstance(texts, list | tuple) and len(texts) == 2 and isinstance(texts[1], list | tuple):
            texts = [texts[0], *texts[1]]
        if isinstance(texts, str) or not texts:
            raise DistillError(f"Cannot read {repr(value)[:80]}. Give {wanted}.")
        return strings(texts, (), None, wanted)

    def samples(self) -> Sequence[Input]:
        return SAMPLE_PAIRS

    def flattened(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return [(query, candidate) for query, *candidates in inputs for candidate in candidates]

    def outputs(self, inputs: Sequence[Any], run: Run) -> Any:
        return _regrouped(super().outputs(inputs, run).reshape(-1), [len(texts) - 1 for texts in inputs])

    def answers(self, inputs: Sequence[Any], outputs: Any, top_k: TopK) -> Any:
        count = None if top_k == "best" else top_k
        return [
            [{"corpus_id": index, "score": float(scores[index])} for index in best_first(scores, count).tolist()]
            for scores in outputs
        ]

    def columns(self, top_k: int) -> list[str]:
        return ["ranking", "score"]

    def cells(self, answer: Any) -> list[Any]:
        cells = [[each[key] for each in answer] for key in ("corpus_id", "score")]
        return [each[0] for each in cells] if len(answer) == 1 else cells


class VectorDecoder(Decoder):
    """The graph pools and normalises. Each text of a pair, which only the metrics ask for, has its own vector."""

    output_names = ("sentence_embedding",)

    def accept(self, value: Any) -> Input:
        return strings(value, ["text"], [1], "one text for each vector; in a file, name it with --text_column")[0]

    def flattened(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return [part for texts in inputs for part in parts(texts)]

    def outputs(self, inputs: Sequence[Any], run: Run) -> Any:
        return _regrouped(super().outputs(inputs, run), [len(parts(texts)) for texts in inputs])

    def answers(self, inputs: Sequence[Any], outputs: Any, top_k: TopK) -> Any:
        return np.concatenate(outputs)

    def joined(self, parts: Sequence[Any]) -> Any:
        return np.concatenate(parts)

    def columns(self, top_k: int) -> list[str]:
        return ["embedding"]

    def cells(self, answer: Any) -> list[Any]:
        return [answer.tolist()]


def _regrouped(values: Any, sizes: Sequence[int]) -> list[Any]:
    return [values[end - size : end] for size, end in zip(sizes, accumulate(sizes))]

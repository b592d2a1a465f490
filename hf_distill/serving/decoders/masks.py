"""The likeliest tokens for each mask of a text."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from hf_distill.errors import DistillError
from hf_distill.serving.decoders.base import Array, Decoder, Run, TopK, best_first, softmax, strings
from hf_distill.serving.samples import SAMPLE_TEXTS
from hf_distill.serving.tokenizing import Vocabulary
from hf_distill.texts import Input


class MaskDecoder(Decoder):
    """The graph returns one row of logits for each mask of the batch, and none for the other tokens."""

    inputs_at_a_time = 32

    def __init__(self, settings: Mapping[str, Any], tokenizer: str | None) -> None:
        super().__init__(settings, tokenizer)
        self.vocabulary = Vocabulary(str(tokenizer))
        self.mask, self.mask_id = settings["mask_token"], settings["mask_token_id"]

    def accept(self, value: Any) -> Input:
        return strings(value, ["text"], [1], f"a text with {self.mask} in it")[0]

    def samples(self) -> Sequence[Input]:
        return [f"{self.mask} {text}" for text in SAMPLE_TEXTS]

    def outputs(self, inputs: Sequence[Any], run: Run) -> Any:
        if bare := [text for text in inputs if self.mask not in text]:
            raise DistillError(f"The text {bare[0][:60]!r} has no {self.mask}. Put one where a token is to be guessed.")
        return run(self.feeder.encode(inputs))

    def by_row(self, outputs: Sequence[Array], rows: Sequence[Any]) -> Iterable[Array]:
        return np.split(outputs[0], np.cumsum([row.ids.count(self.mask_id) for row in rows])[:-1])

    def respond(self, inputs: Sequence[Any], run: Run, top_k: TopK, **options: Any) -> Any:
        outputs = self.outputs(inputs, run)
        if cut := [text for text, logits in zip(inputs, outputs) if len(logits) < text.count(self.mask)]:
            raise DistillError(
                f"The text {cut[0][:60]!r} has a {self.mask} past the {self.feeder.max_length} tokens that the model "
                "reads. Shorten it."
            )
        return self.answers(inputs, outputs, top_k)

    def answers(self, inputs: Sequence[Any], outputs: Any, top_k: TopK) -> Any:
        """As in a pipeline, a text with several masks has a list with an answer for each."""
        answers = []
        for logits in outputs:
            ranked = [self._ranked(scores, 1 if top_k == "best" else top_k) for scores in softmax(logits)]
            found = [tokens[0] for tokens in ranked] if top_k == "best" else ranked
            answers.append(found[0] if len(found) == 1 else found)
        return answers

    def _ranked(self, scores: Array, count: int | None) -> list[dict[str, Any]]:
        best = best_first(scores, count).tolist()
        return [
            {"score": float(scores[token]), "token": token, "token_str": self.vocabulary.piece(token)} for token in best
        ]

    def columns(self, top_k: int) -> list[str]:
        return ["prediction", "score"]

    def cells(self, answer: Any) -> list[Any]:
        return [_picked(answer, key) for key in ("token_str", "score")]


def _picked(answer: Any, key: str) -> Any:
    return [_picked(each, key) for each in answer] if isinstance(answer, list) else answer[key]

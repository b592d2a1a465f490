"""What every decoder does: from inputs to a model's rows, and from its outputs to answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from hf_distill.errors import DistillError
from hf_distill.limits import check_text
from hf_distill.serving.samples import SAMPLE_PAIRS, SAMPLE_TEXTS
from hf_distill.serving.tokenizing import Tokens
from hf_distill.texts import Input

type Array = NDArray[Any]
type Prediction = dict[str, Any]
type TopK = int | Literal["best"] | None
type Run = Callable[[Sequence[Any]], list[Array]]
"""From rows to what `Decoder.by_row` makes of each one's outputs, however they were batched."""


class Decoder(ABC):
    """It knows nothing of what runs the model, so PyTorch and ONNX Runtime are scored by the same code."""

    reads: ClassVar[str] = "texts"
    """The kind of input, which says how to find it among a table's columns."""
    output_names: ClassVar[tuple[str, ...]] = ("logits",)
    in_windows: ClassVar[bool] = False
    """Whether a long text is read to its end, and not cut."""
    tuned: ClassVar[tuple[str, ...]] = ()
    """The settings that validation data chooses."""
    minds_pairs: ClassVar[bool] = False
    """Whether a model is for single texts or for pairs, as its training data was."""
    generates: ClassVar[bool] = False
    """Whether an answer is written token by token. Such a decoder has a `write`."""
    inputs_at_a_time: ClassVar[int] = 2048
    options: ClassVar[tuple[str, ...]] = ()
    """The keywords of `respond`."""

    def __init__(self, settings: Mapping[str, Any], tokenizer: str | None) -> None:
        """`settings` is the `serving` section of `distillation.json`, and `tokenizer` the content of its file."""
        self.settings = dict(settings)
        self.labels: list[str] = settings["labels"]
        self.feeder: Any = self.make_feeder(tokenizer)

    def make_feeder(self, tokenizer: str | None) -> Any:
        return Tokens(str(tokenizer), self.settings, whole=self.in_windows)

    @property
    def is_tuned(self) -> bool:
        return any(name in self.settings for name in self.tuned)

    def keep_tuning(self, earlier: Mapping[str, Any]) -> None:
        """Take over what was chosen for an earlier export of the same weights."""
        self.settings |= {name: earlier[name] for name in self.tuned if name in earlier}

    def leaves_a_part_unread(self, value: Any) -> bool:
        """Of an input that is read in windows."""
        return False

    def is_one_input(self, inputs: Any) -> bool:
        """Whether a caller gave it without a list around it."""
        return isinstance(inputs, str | bytes | Mapping) or not isinstance(inputs, Iterable)

    def accept(self, value: Any) -> Input:
        """A user's input, checked."""
        keys = ["text", "text_pair"] if isinstance(value, Mapping) and value.get("text_pair") is not None else ["text"]
        texts = strings(value, keys, (1, 2), "a text, a pair of texts, or a dict of 'text' and 'text_pair'")
        if self.settings["pairs"] and len(texts) == 1:
            raise DistillError(
                "This model was trained on pairs, and got a single text. Give two texts for each input; "
                "in a file, name their columns with --text_column and --text_pair_column."
            )
        return texts[0] if len(texts) == 1 else texts

    def samples(self) -> Sequence[Input]:
        """Built-in inputs, so that a model can be timed without any data."""
        return SAMPLE_PAIRS if self.settings["pairs"] else SAMPLE_TEXTS

    def flattened(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """What the feeder encodes for these inputs."""
        return inputs

    def outputs(self, inputs: Sequence[Any], run: Run) -> Any:
        """The raw output for each input."""
        return np.array(run(self.feeder.encode(self.flattened(inputs))))

    def respond(self, inputs: Sequence[Any], run: Run, top_k: TopK, **options: Any) -> Any:
        """From a user's inputs to their answers."""
        return self.answers(inputs, self.outputs(inputs, run), top_k, **options)

    def on_session(self, session: Any, feed: Mapping[str, Any]) -> Sequence[Array]:
        """One batch's outputs from ONNX Runtime."""
        return session.run(self.output_names, {each.name: feed[each.name] for each in session.get_inputs()})

    def by_row(self, outputs: Sequence[Array], rows: Sequence[Any]) -> Iterable[Array]:
        """One batch's outputs, in the order of `output_names`, as one array for each row."""
        return outputs[0]

    @abstractmethod
    def answers(self, inputs: Sequence[Any], outputs: Any, top_k: TopK) -> Any:
        """What the user gets for each input."""

    def joined(self, parts: Sequence[Any]) -> Any:
        """The answers to several parts of one call."""
        return [answer for part in parts for answer in part]

    def alone(self, answers: Any, top_k: TopK) -> Any:
        """The answer to an input that came without a list around it, as a pipeline gives it."""
        return answers[0]

    @abstractmethod
    def columns(self, top_k: int) -> list[str]:
        """The columns that answers add to a table."""

    @abstractmethod
    def cells(self, answer: Any) -> list[Any]:
        """Their values."""


def strings(value: Any, keys: Sequence[str], counts: Sequence[int] | None, wanted: str) -> tuple[str, ...]:
    """A text, a list of texts, or a dict of them under `keys`, as a tuple."""
    texts: Any = (
        [value] if isinstance(value, str) else list(map(value.get, keys)) if isinstance(value, Mapping) else value
    )
    is_list = isinstance(texts, Sequence) and (counts is None or len(texts) in counts)
    if not (is_list and all(isinstance(text, str) for text in texts)):
        raise DistillError(f"Cannot read {repr(value)[:80]}. Give {wanted}.")
    return tuple(map(check_text, texts))


def softmax(logits: Array) -> Array:
    scores = np.exp(logits - logits.max(-1, keepdims=True))
    return scores / scores.sum(-1, keepdims=True)


def best_first(scores: Array, count: int | None) -> Array:
    """The positions of a row's highest scores."""
    if count is None or count >= len(scores):
        return np.argsort(-scores, kind="stable")
    best = np.sort(np.argpartition(-scores, count)[:count])
    return best[np.argsort(-scores[best], kind="stable")]


def ranks(names: Sequence[str], top_k: int) -> list[str]:
    """`prediction`, `score`, `prediction_2`, `score_2` and so on."""
    return [name + (f"_{rank}" if rank > 1 else "") for rank in range(1, top_k + 1) for name in names]

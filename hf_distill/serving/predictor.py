"""Text in, label out, on ONNX Runtime."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from hf_distill.errors import DistillError, first_line
from hf_distill.limits import check_text
from hf_distill.serving.batching import length_batches
from hf_distill.serving.decoders import DECODERS
from hf_distill.serving.manifest import FP32_FILE, INT8_FILE, MANIFEST, TOKENIZER_FILE, WEIGHTS_SUFFIX, read_manifest
from hf_distill.serving.providers import CPU, check_no_fallback, installed_provider
from hf_distill.serving.runner import Runner
from hf_distill.serving.samples import SAMPLE_TEXTS
from hf_distill.serving.tokenizing import load_encoder
from hf_distill.texts import Text

Input = str | Sequence[str] | Mapping[str, str]


class Predictor:
    """Serves a folder that `export_onnx` wrote. One instance can be called from several threads."""

    def __init__(self, folder: Path, quantized: bool = True, threads: int | None = None, provider: str = CPU) -> None:
        self.path = folder / (INT8_FILE if quantized else FP32_FILE)
        self.settings: dict[str, Any] = read_manifest(folder).get("serving", {})
        if not (self.settings and self.path.is_file()):
            raise DistillError(f"{folder} holds no exported model. Run `hf-distill export` on it first.")
        if self.settings["decoder"] not in DECODERS:
            raise DistillError(f"This release cannot serve {self.settings['decoder']!r} models. Upgrade hf_distill.")
        self.decoder = DECODERS[self.settings["decoder"]]
        self.labels: list[str] = self.settings["labels"]
        self.encode = load_encoder(
            folder / self.settings["tokenizer"], self.settings["max_length"], self.settings["truncation_side"]
        )
        provider = installed_provider(provider)
        self.runner = Runner(self.path, provider, threads)
        self.session = self.runner.session
        self.input_names = [each.name for each in self.session.get_inputs()]
        if provider != CPU:
            check_no_fallback(self.path, provider, self.feed(self.encode(SAMPLE_TEXTS)))

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        quantized: bool = True,
        *,
        threads: int | None = None,
        provider: str = CPU,
        revision: str | None = None,
        token: str | None = None,
    ) -> "Predictor":
        """Load the int8 model, or the fp32 one, from a folder or a Hub id. `threads` defaults to all cores."""
        if not os.path.isdir(source):
            source = _download(os.fspath(source), INT8_FILE if quantized else FP32_FILE, revision, token)
        return cls(Path(source), quantized, threads, provider)

    def __call__(
        self,
        inputs: str | Mapping[str, str] | Iterable[Input],
        top_k: int | Literal["best"] | None = "best",
        batch_size: int = 32,
    ) -> list[Any]:
        """One `{"label", "score"}` for each input, in order.

        An input is a text, or a pair given as two texts or as `{"text": ..., "text_pair": ...}`. As in a pipeline,
        `top_k` makes each answer a list of that many classes, and `top_k=None` a list of all of them.
        """
        if top_k not in ("best", None) and not (isinstance(top_k, int) and top_k > 0):
            raise DistillError(f"top_k is {top_k!r}. Use a number of 1 or more, or None for all classes.")
        alone = isinstance(inputs, str | Mapping)
        texts = [as_text(each) for each in ([inputs] if alone else inputs)]
        if self.settings["pairs"] and any(isinstance(text, str) for text in texts):
            raise DistillError(
                "This model was trained on pairs, and got a single text. Give two texts for each input; "
                "in a file, name their columns with --text_column and --text_pair_column."
            )
        ranked = self.decoder.rank(self.logits(texts, batch_size), self.labels, 1 if top_k == "best" else top_k)
        if top_k == "best":
            return [classes[0] for classes in ranked]
        return ranked[0] if alone else ranked

    def logits(self, texts: Sequence[Text], batch_size: int = 32) -> NDArray[np.float32]:
        """The raw outputs, in the order of `texts`. Up to `batch_size` texts of similar length share a batch."""
        if batch_size < 1:
            raise DistillError(f"batch_size is {batch_size}. Use 1 or more.")
        encodings = self.encode(texts)
        lengths = [len(encoding) for encoding in encodings]
        batches = length_batches(lengths, batch_size, self.runner.tokens_in_a_batch)
        answers = self.runner.run(batches, lambda rows: self.feed([encodings[row] for row in rows]), sum(lengths))
        logits = np.empty((len(texts), len(self.labels)), np.float32)
        for rows, answer in zip(batches, answers):
            logits[rows] = answer
        return logits

    def feed(self, encodings: Sequence[Any]) -> dict[str, NDArray[np.int64]]:
        """The graph's inputs for these encodings, padded as one batch."""
        ids, mask, segments = np.zeros((3, len(encodings), max(map(len, encodings))), np.int64)
        ids[:] = self.settings["pad_token_id"]
        for row, encoding in enumerate(encodings):
            real = slice(len(encoding)) if self.settings["padding_side"] == "right" else slice(-len(encoding), None)
            ids[row, real], mask[row, real] = encoding.ids, 1
            if self.settings["segment_ids"]:
                segments[row, real] = encoding.type_ids
        arrays = {"input_ids": ids, "attention_mask": mask, "token_type_ids": segments}
        return {name: arrays[name] for name in self.input_names}


def as_text(value: Any) -> Text:
    parts = [value] if isinstance(value, str) else value
    if isinstance(value, Mapping):
        parts = [value.get("text")] + ([] if value.get("text_pair") is None else [value["text_pair"]])
    if not (isinstance(parts, Sequence) and len(parts) in (1, 2) and all(isinstance(part, str) for part in parts)):
        raise DistillError(
            f"Cannot classify {repr(value)[:80]}. Give a text, a pair of texts, or a dict of 'text' and 'text_pair'."
        )
    return check_text(parts[0]) if len(parts) == 1 else (check_text(parts[0]), check_text(parts[1]))


def _download(repo_id: str, graph: str, revision: str | None, token: str | None) -> str:
    from huggingface_hub import snapshot_download  # slow to import, and a local folder does not need it

    files = [MANIFEST, "tokenizer.json", TOKENIZER_FILE, graph, graph + WEIGHTS_SUFFIX]
    try:
        return snapshot_download(repo_id, revision=revision, token=token, allow_patterns=files)
    except (OSError, ValueError) as error:
        raise DistillError(
            f"{repo_id!r} is neither a folder nor a Hub repository that you can reach (`hf auth login` for a private "
            f"one). The Hub client said: {first_line(error)}"
        ) from error

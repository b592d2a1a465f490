"""An input in, an answer out, on ONNX Runtime."""

import os
from itertools import batched
from pathlib import Path
from typing import Any

from hf_distill.errors import DistillError, first_line
from hf_distill.serving.decoders import DECODERS
from hf_distill.serving.decoders.base import TopK
from hf_distill.serving.manifest import (
    FP32_FILE,
    INT8_FILE,
    MANIFEST,
    TOKENIZER_FILE,
    WEIGHTS_SUFFIX,
    read_manifest,
    refuse_a_runs_folder,
)
from hf_distill.serving.model import OnnxModel
from hf_distill.serving.providers import CPU, check_no_fallback, installed_provider

PARTS_IN_MEMORY = 4
"""A larger part has more texts of each length, and keeps more cores busy."""


class Predictor(OnnxModel):
    """Serves a folder that `export_onnx` wrote. One instance can be called from several threads."""

    def __init__(self, folder: Path, quantized: bool = True, threads: int | None = None, provider: str = CPU) -> None:
        path = folder / (INT8_FILE if quantized else FP32_FILE)
        self.settings: dict[str, Any] = read_manifest(folder).get("serving", {})
        if not (self.settings and path.is_file()):
            refuse_a_runs_folder(folder)
            raise DistillError(f"{folder} holds no exported model. Run `hf-distill export` on it first.")
        if self.settings["decoder"] not in DECODERS:
            raise DistillError(f"This release cannot serve {self.settings['decoder']!r} models. Upgrade hf_distill.")
        tokenizer = self.settings.get("tokenizer") and (folder / self.settings["tokenizer"]).read_text(encoding="utf-8")
        decoder, provider = DECODERS[self.settings["decoder"]](self.settings, tokenizer), installed_provider(provider)
        super().__init__(decoder, path, threads, provider)
        self.labels = decoder.labels
        if provider != CPU:
            check_no_fallback(path, provider, self._sample_run)

    def _sample_run(self, session: Any) -> None:
        def run(rows: Any) -> list[Any]:
            return list(self.decoder.by_row(self.decoder.on_session(session, self.decoder.feeder.feed(rows)), rows))

        self.decoder.respond([self.decoder.accept(self.decoder.samples()[0])], run, "best")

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
    ) -> Predictor:
        """Load the int8 model, or the fp32 one, from a folder or a Hub id. `threads` defaults to all cores."""
        if not os.path.isdir(source):
            source = _download(os.fspath(source), INT8_FILE if quantized else FP32_FILE, revision, token)
        return cls(Path(source), quantized, threads, provider)

    def __call__(self, inputs: Any, top_k: TopK = "best", batch_size: int = 32, **options: Any) -> Any:
        """One answer for each input, in order; for a classifier, `{"label", "score"}`. See docs/tasks.md for the rest.

        An input is a text, or a pair given as two texts or as `{"text": ..., "text_pair": ...}`. As in a pipeline,
        `top_k` makes each answer a list of that many, and `top_k=None` a list of all classes.
        """
        if top_k not in ("best", None) and not (isinstance(top_k, int) and top_k > 0):
            raise DistillError(f"top_k is {top_k!r}. Use a number of 1 or more, or None for all classes.")
        if hasattr(inputs, "columns"):  # iterating over a data frame gives its columns' names
            raise DistillError("The inputs are a whole table. Give one of its columns, or a list of pairs or dicts.")
        decoder, alone = self.decoder, self.decoder.is_one_input(inputs)
        if unknown := options.keys() - {*decoder.options}:
            known = ", ".join([*decoder.options, "top_k"])
            raise DistillError(f"There is no option {min(unknown)!r}. Use {known} or batch_size.")
        run, accepted = self._in_batches(batch_size), map(decoder.accept, [inputs] if alone else inputs)
        # In parts, so that only the answers grow with the call. A sampled text depends on its place in the whole.
        size = PARTS_IN_MEMORY * decoder.inputs_at_a_time
        parts = [tuple(accepted)] if decoder.generates else batched(accepted, size)
        answered = [decoder.respond(list(part), run, top_k, **options) for part in parts if part]
        answers = decoder.joined(answered) if answered else []
        return decoder.alone(answers, top_k) if alone else answers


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

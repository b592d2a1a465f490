"""From a PyTorch model to its two graphs: export, rewrite, quantize."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from hf_distill.compat import EXPORT_BACKEND
from hf_distill.deploy.graph import publish_graph, save_beside, save_draft
from hf_distill.deploy.optimize import PORTABLE, Optimizer, for_the_cpu
from hf_distill.deploy.precision import ROWS_SCORED, Validation, spare_sensitive_operators
from hf_distill.deploy.rewrites.tables import quantize_tables
from hf_distill.deploy.verify import BATCHES, refusal
from hf_distill.errors import DistillError, first_line
from hf_distill.models import input_names, length_limit, only
from hf_distill.serving.manifest import FP32_FILE, INT8_FILE, ONNX_FOLDER
from hf_distill.serving.samples import SAMPLE_TEXTS
from hf_distill.tasks import task_of
from hf_distill.texts import Text


def export_backend() -> Any:
    try:
        return import_module(f"hf_distill.deploy.{EXPORT_BACKEND}")
    except ImportError as error:
        raise DistillError(
            f"The exporter cannot be imported ({error}). With transformers 4, install hf_distill with its [optimum] "
            "extra; otherwise upgrade transformers."
        ) from error


def write_graphs(
    model: Any, tokenizer: Any, max_length: int, validation: Sequence[tuple[Text, int]], staging: Path
) -> dict[str, Any]:
    """Write both graphs under `staging`, and return what the manifest records of them."""

    def encode(texts: Sequence[Text], length: int = max_length, kind: str = "np") -> Any:
        return tokenizer(list(texts), padding=True, truncation=True, max_length=length, return_tensors=kind)

    backend, drafts = export_backend(), staging / "drafts"
    for folder in (drafts, staging / ONNX_FOLDER):
        folder.mkdir()
    sample = only(encode(SAMPLE_TEXTS[:3], length_limit(model, tokenizer, 11), "pt"), input_names(model))
    with _converting(model):
        unchanged = save_draft(backend.export(model, sample, task_of(model, "model"), drafts), drafts)
    try:
        optimize = Optimizer(unchanged, [encode(texts) for texts in BATCHES])
    except DistillError as error:
        raise refusal(model, str(error)) from error
    fp32, portable = optimize(PORTABLE)
    exact, tuned = optimize(for_the_cpu(getattr(model.config, "num_attention_heads", 1)))
    record: dict[str, Any] = {"rewrites": {"fp32": portable, "int8": tuned}}

    with_tables = ir.load(exact)
    quantize_tables(with_tables)
    with _converting(model):
        int8 = save_draft(backend.quantize(save_beside(with_tables, exact), model, sample), drafts)
    if validation:
        rows = [validation[row] for row in np.random.default_rng(0).permutation(len(validation))[:ROWS_SCORED]]
        held_out = Validation([encode([text]) for text, _ in rows], np.array([label for _, label in rows]))
        int8, record["validation"] = spare_sensitive_operators(exact, int8, held_out)
    publish_graph(fp32, staging / FP32_FILE)
    publish_graph(int8, staging / INT8_FILE)
    return record


@contextmanager
def _converting(model: Any) -> Iterator[None]:
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    except (RuntimeError, ValueError, KeyError) as error:
        raise DistillError(
            f"The exporter cannot convert a {type(model).__name__}: {first_line(error)} "
            "The other stack may support it; see docs/serving.md."
        ) from error

"""From a PyTorch model to its two graphs: export, rewrite, quantize."""

import io
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

import onnx_ir as ir

from hf_distill.calling import input_names, only
from hf_distill.compat import EXPORT_BACKEND
from hf_distill.deploy import with_torch
from hf_distill.deploy.convolutions import ROWS_CALIBRATED, calibrated, is_convolutional, shrink_kernels
from hf_distill.deploy.graph import publish_graph, save_beside, save_draft
from hf_distill.deploy.optimize import PORTABLE, Optimizer, for_the_cpu
from hf_distill.deploy.precision import spare_sensitive_operators
from hf_distill.deploy.rewrites.tables import quantize_tables
from hf_distill.deploy.validation import Validation, built_in_validation
from hf_distill.deploy.verify import minds_padding, reference_feeds, refusal
from hf_distill.errors import DistillError, first_line
from hf_distill.inference import TorchPredictor
from hf_distill.ngrams import NgramsForSequenceClassification
from hf_distill.serving.manifest import FP32_FILE, INT8_FILE, ONNX_FOLDER

TRACED_ROWS, TRACED_TOKENS = 3, 11


def export_backend() -> Any:
    try:
        return import_module(f"hf_distill.deploy.{EXPORT_BACKEND}")
    except ImportError as error:
        raise DistillError(
            f"The exporter cannot be imported ({error}). With transformers 4, install hf_distill with its [optimum] "
            "extra; otherwise upgrade transformers."
        ) from error


def write_graphs(source: TorchPredictor, validation: Validation | None, staging: Path) -> dict[str, Any]:
    """Write both graphs under `staging`, and return what the manifest records of them."""
    model, task, decoder, drafts = source.model, source.task, source.decoder, staging / "drafts"
    is_stock = hasattr(model, "save_pretrained") and not isinstance(model, NgramsForSequenceClassification)
    backend = export_backend() if task.exported_as and is_stock else with_torch
    for folder in (drafts, staging / ONNX_FOLDER):
        folder.mkdir()
    traced = task.checked_batches(decoder)[0][:TRACED_ROWS]
    length = min(TRACED_TOKENS, decoder.settings.get("max_length", TRACED_TOKENS))
    sample = only(source.tensors(task.processed(source.processor, traced, length)), input_names(model))
    with converting(model):
        unchanged = save_draft(backend.export(source, sample, drafts), drafts)
    try:
        optimize = Optimizer(unchanged, reference_feeds(source), decoder.output_names)
    except DistillError as error:
        raise refusal(model, str(error)) from error
    fp32, portable = optimize(PORTABLE)
    exact, tuned = optimize(for_the_cpu(getattr(getattr(model, "config", None), "num_attention_heads", 1)))
    record: dict[str, Any] = {"rewrites": {"fp32": portable, "int8": tuned}}
    if task.main_input == "input_ids" and minds_padding(source):
        record["minds_padding"] = True

    smaller = ir.load(exact)
    quantize_tables(smaller)
    shrink_kernels(smaller)
    with converting(model):
        int8 = save_draft(backend.quantize(save_beside(smaller, exact), model, sample), drafts)
    if validation is not None:
        int8, record["validation"] = _validated(exact, int8, validation, model)
    else:
        built_in = built_in_validation(source)
        int8, found = spare_sensitive_operators(exact, int8, built_in, built_in.outputs(exact))
        record |= {"validation": found | {"built_in": True}} if found["in_float"] else {}
    publish_graph(fp32, staging / FP32_FILE)
    publish_graph(int8, staging / INT8_FILE)
    return record


def _validated(exact: Path, int8: Path, validation: Validation, model: Any) -> tuple[Path, dict[str, Any]]:
    """The fastest graph that loses little enough. The decoder gets its thresholds on the way."""
    expected = validation.outputs(exact)
    validation.judge(exact).calibrate(expected, validation.examples.gold)
    # Ranges are measured on single rows, so those of a text's mask would leave no room for padding.
    if validation.task.main_input != "input_ids" and is_convolutional(ir.load(exact)):
        with converting(model):
            whole = calibrated(exact, validation.feeds(ROWS_CALIBRATED))
        if validation.allows(lost := validation.points_lost(expected, whole)):
            return whole, {"rows": len(expected), "points_lost": lost, "calibrated": True}
    return spare_sensitive_operators(exact, int8, validation, expected)


@contextmanager
def converting(model: Any) -> Iterator[None]:
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    except Exception as error:  # a trace can fail in any way that the model's code can
        raise DistillError(
            f"The exporter cannot convert a {type(model).__name__}: {first_line(error)} "
            "The other stack may support it; see docs/serving.md."
        ) from error

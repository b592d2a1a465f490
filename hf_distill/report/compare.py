"""The teacher, the student and the int8 student on the same texts."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hf_distill.classes import class_names, class_order
from hf_distill.console import progress
from hf_distill.hardware import cpu_name
from hf_distill.inference import TorchPredictor
from hf_distill.serving.decoders import DECODERS
from hf_distill.serving.predictor import Predictor, Text
from hf_distill.serving.timing import graph_megabytes, time_calls
from hf_distill.tasks.base import Task

TIMED_TEXTS = 100


def compare(
    task: Task,
    teacher: TorchPredictor,
    student: TorchPredictor,
    served: Path,
    texts: Sequence[Text],
    labels: NDArray[Any],
    device: torch.device,
    metric: Any = None,
) -> dict[str, Any]:
    """Scores, sizes and latencies. Latency is for one text on the CPU, with torch's current number of threads."""
    threads = torch.get_num_threads()
    int8 = Predictor(served, threads=threads)
    order = class_order(class_names(student.model), class_names(teacher.model)) or slice(None)
    teacher_logits = _score(teacher, texts, device, "Scoring the teacher")[:, order]
    student_logits = _score(student, texts, device, "Scoring the student")
    # One text at a time, as it is timed: dynamic quantization scales each batch as a whole.
    int8_logits = np.concatenate([int8.logits([text]) for text in progress("Scoring the int8 student", texts)])
    decide = DECODERS[task.name].decide

    def row(key: str, name: str, logits: NDArray[Any], size_mb: float, run: Callable[..., object]) -> dict[str, Any]:
        agreement = float(np.mean(decide(logits) == decide(teacher_logits)))
        return {
            "key": key,
            "name": name,
            "metrics": task.metrics(logits, labels, metric) | {"agreement": agreement},
            "size_mb": size_mb,
            "latency_ms": time_calls(partial(run, batch_size=1), texts, 1, TIMED_TEXTS).p50_ms,
        }

    models = [
        row("teacher", "Teacher (PyTorch)", teacher_logits, _megabytes(teacher.model), teacher.logits),
        row("student", "Student (PyTorch)", student_logits, _megabytes(student.model), student.logits),
        row("int8", "Student (int8 ONNX)", int8_logits, graph_megabytes(int8.path), int8.logits),
    ]
    method = (
        f"Scores are in percent, on {len(texts):,} test rows; agreement is with the teacher. Latency is the median for "
        f"one text, tokenization included, on {threads} thread(s) of {cpu_name()}."
    )
    return {"models": models, "test_rows": len(texts), "threads": threads, "cpu": cpu_name(), "notes": [method]}


def verdict(results: dict[str, Any], metric: str, teacher_may_know_test: bool) -> str:
    teacher, _, int8 = results["models"]
    gains = (
        f"The int8 student is {teacher['latency_ms'] / int8['latency_ms']:.1f} times as fast as the teacher "
        f"and {int8['size_mb'] / teacher['size_mb']:.0%} of its size"
    )
    if metric not in int8["metrics"]:
        return (
            f"{gains}. The test rows have no labels; it agrees with the teacher on {int8['metrics']['agreement']:.1%}."
        )
    drop = 100 * (teacher["metrics"][metric] - int8["metrics"][metric])
    sentence = f"{gains}; its {metric} is {abs(drop):.2f} points {'higher' if drop < 0 else 'lower'}."
    if not teacher_may_know_test:
        return sentence
    return (
        f"{sentence} Take that as an upper bound on the loss: the test rows were split from the data, and the teacher "
        "may have been trained on them. To settle it, give a folder that holds train.csv and a test.csv of rows that "
        "the teacher has never seen."
    )


def _score(predictor: TorchPredictor, texts: Sequence[Text], device: torch.device, description: str) -> NDArray[Any]:
    predictor.model.to(device)
    logits = predictor.logits(texts, description=description)
    predictor.model.cpu()
    return logits


def _megabytes(model: torch.nn.Module) -> float:
    return sum(value.nbytes for value in model.parameters()) / 1e6

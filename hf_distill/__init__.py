"""Knowledge distillation for the Hugging Face Trainer, from a teacher to a measured int8 student."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hf_distill.arguments import DistillationArguments
    from hf_distill.deploy.export import export_onnx
    from hf_distill.errors import DistillError, GateError
    from hf_distill.serving.predictor import Predictor
    from hf_distill.students.cut import make_student
    from hf_distill.students.vocabulary import trim_vocabulary
    from hf_distill.teachers.zero_shot import zero_shot_teacher
    from hf_distill.trainer import DistillationTrainer
    from hf_distill.training.context import LossContext
    from hf_distill.training.terms import Term
    from hf_distill.workflows.distill import DistillResult, distill

__version__ = "0.1.0"
__all__ = [
    "DistillError",
    "DistillResult",
    "DistillationArguments",
    "DistillationTrainer",
    "GateError",
    "LossContext",
    "Predictor",
    "Term",
    "distill",
    "export_onnx",
    "make_student",
    "trim_vocabulary",
    "zero_shot_teacher",
]

# Imported on first use, so that a serving image needs neither torch nor transformers.
_MODULES = {
    "DistillError": "errors",
    "DistillResult": "workflows.distill",
    "DistillationArguments": "arguments",
    "DistillationTrainer": "trainer",
    "GateError": "errors",
    "LossContext": "training.context",
    "Predictor": "serving.predictor",
    "Term": "training.terms",
    "distill": "workflows.distill",
    "export_onnx": "deploy.export",
    "make_student": "students.cut",
    "trim_vocabulary": "students.vocabulary",
    "zero_shot_teacher": "teachers.zero_shot",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

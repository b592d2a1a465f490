"""A task's models: which ones fit it, and how they are loaded, saved and served."""

from abc import ABC
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from hf_distill.calling import call, input_names, length_limit
from hf_distill.classes import class_names
from hf_distill.end_tokens import pooled_token
from hf_distill.errors import DistillError
from hf_distill.heads import Head
from hf_distill.models import ModelSource, load_model, load_tokenizer, save_model, untrained_weights
from hf_distill.serving.decoders import DECODERS, Decoder
from hf_distill.serving.samples import SAMPLE_PAIRS, SAMPLE_TEXTS

# None has the shape that the exporter traced. The long text reaches past sliding windows, and gets truncated.
CHECKED_TEXTS = (SAMPLE_TEXTS, SAMPLE_PAIRS, SAMPLE_TEXTS[:1], [" ".join(SAMPLE_TEXTS * 5), SAMPLE_TEXTS[1]])


class Modelled(ABC):
    """A model's processor is its tokenizer, or its image processor."""

    name: ClassVar[str]
    """What `--task` takes. It also names the task's decoder."""
    pipeline_tag: ClassVar[str]
    library: ClassVar[str] = "transformers"
    model_class: ClassVar[Any]
    head: ClassVar[str]
    """The end of the names of its model classes."""
    problem_type: ClassVar[str | None] = None
    main_input: ClassVar[str] = "input_ids"
    has_classes: ClassVar[bool] = False
    """Whether a model's outputs are classes, which are matched by name."""
    is_one_class_for_a_text: ClassVar[bool] = False
    """If so, a bag of n-grams can be its student, and an NLI model its teacher."""
    generates: ClassVar[bool] = False
    """If so, it is a `Generating`."""
    new_head_reads_first_layers: ClassVar[bool] = False
    """Whether a pretrained model that is cut for this task does best with its first layers, and not a spread."""
    fixed_outputs: ClassVar[tuple[str, ...]] = ()
    """The outputs of a new head, where the data does not decide them."""
    usual_length: ClassVar[int | None] = None
    """The default of `max_length`, if less than a model's limit."""
    exported_as: ClassVar[str | None] = None
    """Optimum's name for the task, if the stock model is the served graph. Otherwise `served` is exported."""
    processor_needed: ClassVar[str] = "fast tokenizer that has a padding token"

    @property
    def output_names(self) -> tuple[str, ...]:
        """The outputs that the soft term compares and that the decoder reads."""
        return DECODERS[self.name].output_names

    def fits(self, head: Head) -> bool:
        same_problem = head.problem_type in (None, self.problem_type or head.problem_type)
        return head.kind in (None, self.head) and head.main_input in (None, self.main_input) and same_problem

    def classes(self, model: Any) -> list[str] | None:
        return class_names(model) if self.has_classes else None

    def soft_labels_sum_to_one(self) -> bool:
        raise DistillError(
            f"Soft labels are the probabilities of a row's classes, and the task {self.name} has none. Use its teacher."
        )

    def load(self, source: ModelSource, **options: Any) -> Any:
        return load_model(source, self.model_class, **options)

    def untrained(self, model: Any) -> list[str]:
        return untrained_weights(model)

    def rebuild(self, model: Any, config: Any) -> Any:
        """A model of the same kind for another config, with new weights."""
        return type(model)(config)

    def adopt(self, student: Any, teachers: Sequence[Any]) -> None:
        """Fit a student to the task. It is never shown labels, so it cannot guess its problem type from them."""
        if self.problem_type and hasattr(student, "config"):
            student.config.problem_type = self.problem_type

    def save(self, model: Any, weights: dict[str, Tensor], folder: Path, is_checkpoint: bool) -> None:
        save_model(model, weights, folder)

    def load_processor(self, source: ModelSource) -> Any | None:
        return load_tokenizer(source)

    def can_serve(self, processor: Any) -> bool:
        """Serving reads `tokenizer.json`, which only a fast tokenizer has, and pads its batches."""
        return processor is not None and processor.is_fast and processor.pad_token_id is not None

    def lent_processor(self, processor: Any, model: Any, example: Any) -> Any | None:
        """The teacher's processor, for a student that has none, if it can use that one."""
        return (
            processor
            if getattr(getattr(model, "config", None), "vocab_size", len(processor)) >= len(processor)
            else None
        )

    def resized_processor(self, processor: Any, side: int) -> Any:
        raise DistillError(f"The task {self.name} reads no images. Drop image_size and teacher_image_size.")

    def serving_settings(self, model: Any, processor: Any, max_length: int | None) -> dict[str, Any]:
        end = None if self.generates else pooled_token(model)
        return {
            **({} if end is None else {"pooled_token_id": end}),
            "max_length": length_limit(model, processor, max_length or self.usual_length),
            "truncation_side": processor.truncation_side,
            "padding_side": processor.padding_side,
            "pad_token_id": processor.pad_token_id,
            "segment_ids": "token_type_ids" in processor.model_input_names,
        }

    def definition(self, processor: Any) -> str | None:
        """The content of `tokenizer.json`."""
        return processor.backend_tokenizer.to_str()

    def decoder(self, model: Any, processor: Any, max_length: int | None = None, **settings: Any) -> Decoder:
        known = {"decoder": self.name, "labels": self.classes(model) or [], "pairs": False}
        known |= self.serving_settings(model, processor, max_length)
        return DECODERS[self.name](known | settings, self.definition(processor))

    def served(self, model: Any, inputs: Mapping[str, Tensor], settings: Mapping[str, Any]) -> dict[str, Tensor]:
        """The outputs of the served graph, in PyTorch."""
        outputs = self.named(call(model, inputs, input_names(model)))
        return {name: outputs[name] for name in self.output_names}

    def named(self, outputs: Any) -> Any:
        """A user's module may return one bare tensor, which arrives here as `logits`. A lone score may be squeezed."""
        return {**outputs, "logits": outputs["logits"][:, None]} if outputs["logits"].ndim == 1 else outputs

    def checked_batches(self, decoder: Decoder) -> Sequence[Sequence[Any]]:
        """Built-in inputs, on which an export must match PyTorch."""
        return CHECKED_TEXTS

    def processed(self, processor: Any, inputs: Sequence[Any], max_length: int | None) -> dict[str, Any]:
        """One batch as the model's own processor makes it, in numpy."""
        return dict(processor(list(inputs), padding=True, truncation=True, max_length=max_length, return_tensors="np"))

    def example_call(self, location: str, record: Mapping[str, Any]) -> tuple[str, str]:
        """For the model card: code that runs the student in its usual library, and an input for `Predictor`."""
        text = '{"text": "first", "text_pair": "second"}' if record["data"].get("pairs") else '"text"'
        return pipeline_call(self.pipeline_tag, location, text), text


def pipeline_call(tag: str, location: str, arguments: str) -> str:
    return f'from transformers import pipeline\n\npipeline("{tag}", model="{location}")({arguments})'

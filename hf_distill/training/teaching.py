"""Setting the teachers and projectors beside the student, and running both for a batch."""

import copy
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from itertools import islice
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import TrainerCallback, set_seed

from hf_distill.arguments import DistillationArguments
from hf_distill.classes import class_names
from hf_distill.compat import recomputes_activations
from hf_distill.errors import DistillError
from hf_distill.features.projectors import Projectors
from hf_distill.hub.lineage import describe_data, describe_run
from hf_distill.models import ModelSource, as_outputs, input_names, load_model, load_tokenizer, only
from hf_distill.shortcuts import Shortcuts, attention_for_training
from hf_distill.tasks import DEFAULT_TASK, task_of
from hf_distill.tasks.base import Batch, real_tokens
from hf_distill.teachers.assemble import Teachers
from hf_distill.teachers.base import HIDDEN, Teacher, hidden_name
from hf_distill.teachers.ensemble import of_member
from hf_distill.teachers.views import TEACHER_PREFIX, TeacherCollator
from hf_distill.training.class_weights import class_weights
from hf_distill.training.context import LossContext, TeacherOutputs
from hf_distill.training.counting import REAL_ROWS, CountingTrainer
from hf_distill.training.guards import check_collator, check_dataset_labels, watching
from hf_distill.training.prefill import Prefill
from hf_distill.training.publishing import PublishingTrainer
from hf_distill.training.terms import Term

EXAMPLES_INSPECTED = 8
PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


class TeachingTrainer(PublishingTrainer, CountingTrainer):
    """All of `DistillationTrainer` but its loss."""

    args: DistillationArguments
    data_collator: Any
    _signature_columns: Any
    terms: ClassVar[Mapping[str, Term]] = {}
    """A subclass's declarations, by the term's name: "soft", "hard", "hidden" or a key of `extra_losses`."""

    def __init__(
        self,
        model: ModelSource | None = None,
        args: DistillationArguments | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        teacher_model: ModelSource | list[ModelSource] | None,
        teacher_processing_class: Any = None,
        compute_loss_func: Callable[..., Tensor] | None = None,
        **trainer_options: Any,
    ) -> None:
        args = DistillationArguments() if args is None else args
        if not isinstance(args, DistillationArguments):
            raise DistillError(f"args is a {type(args).__name__}. Use DistillationArguments, which extends it.")
        check_collator(data_collator)
        if model is not None and not isinstance(model, nn.Module):
            set_seed(args.seed)  # the Trainer seeds too late for a head that loading initialises
            processing_class = load_tokenizer(model) if processing_class is None else processing_class
            model = load_model(model, DEFAULT_TASK.model_class)
        super().__init__(model, args, data_collator, train_dataset, eval_dataset, processing_class, **trainer_options)
        # Kept from the Trainer, whose scaling for accumulation changes when it sees one.
        self.hard_loss_func = compute_loss_func
        self.task = task_of(self.model, "student")
        if args.label_names and tuple(args.label_names) != self.task.label_names:
            raise DistillError(f"label_names is {args.label_names}. Drop it, and name the column of labels 'labels'.")
        self.label_names = list(self.task.label_names)
        self.provenance = {}

        examples = _first_examples(train_dataset)
        tokenizer = processing_class or getattr(data_collator, "tokenizer", None)
        dtype = PRECISIONS.get(self.accelerator.mixed_precision, torch.float32)
        self.teachers = Teachers(
            teacher_model,
            teacher_processing_class,
            self.model,
            tokenizer,
            examples,
            self.task,
            args,
            dtype,
            self.reads_are_known(),
        )
        self.teacher_model = self.teachers.models[0] if len(self.teachers.models) == 1 else self.teachers.models
        if self.teachers.own_views:
            self.data_collator = TeacherCollator(self.data_collator, self.teachers.own_views)
        self.add_callback(_EpochEnds(self.teachers))
        self.add_callback(Prefill(self.teachers.caches, lambda batch: self.teacher_outputs(batch).fetch()))

        self.projectors: Projectors | None = None
        self._fitted_to: object = None
        self._past_first_step = not self.teachers.models
        self._fit_to_student()
        labels_alone = not self.teachers.models or not (args.alpha or self.projectors or self.terms)
        check_dataset_labels(train_dataset, self.model, self.teachers.models, self.task, labels_alone)
        self.class_weights = None
        if args.class_weights is not None:
            self.class_weights = class_weights(args.class_weights, train_dataset, class_names(self.model)).to(
                args.device
            )

    def lineage(self) -> dict[str, Any]:
        if "data" not in self.provenance:
            self.provenance["data"] = describe_data(self.train_dataset)
        teachers = zip(self.teachers.models, self.teachers.fingerprints, self.teachers.weights)
        return describe_run(self.task, self.model, teachers, self._starting_args, self.state) | self.provenance

    def reads_are_known(self) -> bool:
        """Whether the loss is sure to read no more of a model than its logits and the mapped layers."""
        raise NotImplementedError

    def teacher_outputs(self, batch: Batch) -> TeacherOutputs:
        inputs = self._model_inputs(batch)
        return TeacherOutputs(self.teachers, self.transfer.originals(inputs), self._teacher_outputs)

    def student_inputs(self, batch: Batch) -> dict[str, Any]:
        inputs = only(self._model_inputs(batch), self._student_input_names)
        return {name: value for name, value in inputs.items() if TEACHER_PREFIX not in name}

    def _model_inputs(self, batch: Batch) -> dict[str, Any]:
        ours = (*self.label_names, REAL_ROWS, self.args.length_column_name)
        return {name: value for name, value in batch.items() if name not in ours}

    def run_models(self, model: nn.Module, batch: Batch, hidden_states: bool) -> LossContext:
        """Run the student. The teacher runs when a hook first reads its outputs."""
        names = self._student_input_names
        hidden_states = hidden_states and (names is None or hasattr(self.model, "config"))
        options = {"output_hidden_states": True} if hidden_states else {}
        # Accelerate's own autocast ends with `forward`, before the hook that runs the projectors.
        with self.accelerator.autocast(), self._shortcuts_taken(batch, hidden_states):
            outputs = as_outputs(model(**self.student_inputs(batch), **options))
            projections = []
            if self.projectors is not None and outputs.get(HIDDEN) is not None:
                projections = list(zip(self.projectors.links, self.projectors.take_projections(outputs)))
        teacher = self.teacher_outputs(batch)
        self._past_first_step = self._past_first_step or torch.is_grad_enabled()
        return LossContext(batch, outputs, teacher, self.state.global_step, self.unit_masks(batch), projections)

    def _shortcuts_taken(self, batch: Batch, hidden_states: bool) -> ExitStack:
        taken = ExitStack()
        # These replay or trace the forward pass, at a time when the shortcuts are no longer there.
        replayed = recomputes_activations(self._shortcuts.model) or self.args.torch_compile
        if replayed or self.is_fsdp_enabled or self.is_deepspeed_enabled or not self._shortcuts.is_stock:
            return taken
        if torch.is_grad_enabled():
            taken.enter_context(attention_for_training(real_tokens(batch)))
        links = self.projectors.links if self.projectors is not None and hidden_states else ()
        last_is_mapped = any(link.student_layer == self._shortcuts.model.config.num_hidden_layers for link in links)
        taken.enter_context(self._shortcuts.taken(first_token_only=self.reads_are_known() and not last_is_mapped))
        return taken

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if self._past_first_step:
            return super().training_step(model, inputs, num_items_in_batch)
        with watching(self.teachers.models) as called:
            loss = super().training_step(model, inputs, num_items_in_batch)
        if not (called or self._past_first_step):
            raise DistillError(
                f"{type(self).__name__}.compute_loss never consulted the teacher, so nothing would be distilled. "
                "Override soft_loss, hard_loss, hidden_loss or extra_losses instead, or call super().compute_loss."
            )
        self._past_first_step = True
        return loss

    def _fit_to_student(self) -> None:
        """Prepare all that depends on the student, which `model_init` replaces, or on settings that a search sets."""
        self._starting_args = copy.copy(self.args)  # what is recorded, though a callback may go on to change them
        student: Any = self.accelerator.unwrap_model(self.model)
        self._shortcuts = Shortcuts(student)
        declared = any(HIDDEN in (term.reads or ()) for term in self.terms.values())
        mapped = bool(self.teachers.models) and (self.args.hidden_weight > 0 or declared)
        if self._fitted_to == (fitted_to := (student, mapped, self.args.layer_map)):
            return
        self._fitted_to = fitted_to
        if any(each.requires_grad and each.dtype in PRECISIONS.values() for each in student.parameters()):
            student.float()  # small updates would be rounded away; bf16=True gives the speed with fp32 weights
        self.task.mark(student)
        self._student_input_names = input_names(student)
        self._teacher_outputs = set(self.task.output_names)
        self.projectors = None
        if mapped:
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(self.args.seed)
                projectors = Projectors(
                    student, self.teachers.models, self.teachers.weights, self.args.layer_map or "uniform"
                )
            self.projectors = projectors.to(self.args.device)
            self._teacher_outputs |= {
                of_member(link.teacher, hidden_name(link.teacher_layer)) for link in projectors.links
            }

    def _attach_projectors(self) -> None:
        if self.projectors is None:
            return
        self.projectors.attach(self.model)
        if self.optimizer is not None:  # built by the user, before the projectors were there
            known = {each for group in self.optimizer.param_groups for each in group["params"]}
            self.optimizer.param_groups[0]["params"] += [p for p in self.projectors.parameters() if p not in known]

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._fit_to_student()
        self.check_checkpoint(resume_from_checkpoint)
        self._attach_projectors()
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        """The one point that comes after `model_init` and a trial's values, and before DDP, in both versions."""
        self.reset_terms()
        self._fit_to_student()
        self._attach_projectors()
        try:
            return super()._inner_training_loop(batch_size, *args, **kwargs)
        finally:
            # Sharded parameters cannot be taken out again; saving leaves them out by name.
            if self.projectors is not None and not (self.is_fsdp_enabled or self.is_deepspeed_enabled):
                self.projectors.detach(self.model)

    def _set_signature_columns_if_needed(self) -> None:
        """The stock Trainer drops every column that the student does not read."""
        super()._set_signature_columns_if_needed()
        needed = [self.args.length_column_name, *self.teachers.columns()]
        self._signature_columns = list(dict.fromkeys([*self._signature_columns, *needed]))


class _EpochEnds(TrainerCallback):
    def __init__(self, teacher: Teacher) -> None:
        self.teacher = teacher

    def on_epoch_end(self, *_args: Any, **_kwargs: Any) -> None:
        self.teacher.end_epoch()


def _first_examples(dataset: Any) -> list[Any]:
    if dataset is None:
        return []
    if hasattr(dataset, "__len__") and not isinstance(dataset, torch.utils.data.IterableDataset):
        examples = [dataset[index] for index in range(min(len(dataset), EXAMPLES_INSPECTED))]
    else:
        examples = list(islice(dataset, EXAMPLES_INSPECTED))
    return [example for example in examples if isinstance(example, Mapping)]

"""Setting the teachers beside the student, and running both for a batch."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset
from transformers import TrainerCallback

from hf_distill.arguments import SHARDED, DistillationArguments
from hf_distill.calling import on_device, within_peft
from hf_distill.compat import recomputes_activations
from hf_distill.depths import depth
from hf_distill.errors import DistillError
from hf_distill.features.layout import check_tokens
from hf_distill.heads import Head
from hf_distill.hub.lineage import describe_data, describe_run, describe_teacher
from hf_distill.models import ModelSource, adapter_state
from hf_distill.shortcuts import attention_for_training
from hf_distill.tasks import check_fit
from hf_distill.tasks.base import Batch, real_tokens
from hf_distill.teachers.assemble import Teachers, as_list, processors_of
from hf_distill.teachers.base import Teacher
from hf_distill.teachers.placing import PRECISIONS
from hf_distill.teachers.views import TEACHER_PREFIX, TeacherCollator
from hf_distill.training.class_weights import class_weights
from hf_distill.training.context import LossContext, TeacherOutputs
from hf_distill.training.counting import REAL_ROWS
from hf_distill.training.exchanges import ExchangeEncoder
from hf_distill.training.fitting import FittingTrainer
from hf_distill.training.guards import check_collator, check_dataset_labels, check_tokenized, watching
from hf_distill.training.loss_plan import LossPlan
from hf_distill.training.on_policy import OnPolicy
from hf_distill.training.prefill import Prefill
from hf_distill.training.setup import choose_task, first_examples, first_student, load_student
from hf_distill.training.sources import check_one_source, moving_average, stored_teacher
from hf_distill.training.variation import Epoch, VaryingCollator


class TeachingTrainer(FittingTrainer):
    """All of `DistillationTrainer` but its loss."""

    data_collator: Any
    _encoder: Any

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
        check_one_source(bool(as_list(teacher_model)), args)
        self._examples = examples = first_examples(train_dataset)
        self.task = task = choose_task(args.task, model, as_list(teacher_model), examples)
        for example in examples:
            task.check_example(example)
        stored_as = {"dtype": PRECISIONS[args.teacher_dtype]} if args.teacher_dtype else {}
        teachers = [task.load(each, **stored_as) for each in as_list(teacher_model)]
        if model is not None:
            if processing_class is None and not isinstance(model, nn.Module):
                processing_class = task.load_processor(model)
            model = load_student(model, task, teachers, args.seed)
        if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
            raise DistillError("A learned prompt cannot be merged into a plain student. Use LoRA adapters.")
        if model is not None and within_peft(model) is model and adapter_state(model):
            raise DistillError("The adapters of `add_adapter` cannot be merged. Use PEFT's `get_peft_model`.")
        self.provenance, self._encoder = {}, None
        if task.generates:
            if compute_loss_func is not None:
                raise DistillError(
                    "A language model's logits are never built for compute_loss_func. Override hard_loss."
                )
            if trainer_options.get("preprocess_logits_for_metrics"):
                raise DistillError(
                    "The predictions are the likeliest tokens already. Drop preprocess_logits_for_metrics."
                )
            student = model or first_student(trainer_options.get("model_init"))
            processing_class = processing_class or getattr(data_collator, "tokenizer", None)
            processing_class = processing_class or (student and task.load_processor(student))
            sides = list(zip(teachers, processors_of(teachers, teacher_processing_class)))
            self._encoder = ExchangeEncoder.for_models(task, (student, processing_class), sides, args)
            if self._encoder.only_writes:
                self.provenance = {"teachers": [describe_teacher(teachers[0])], "other_tokenizer": True}
                teachers, teacher_processing_class = [], None
            train_dataset, eval_dataset = self._encoder(train_dataset, True), self._encoder(eval_dataset, False)
            self._examples = examples = first_examples(train_dataset)
        if isinstance(train_dataset, IterableDataset) and args.accelerator_config.dispatch_batches is None:
            args.accelerator_config.dispatch_batches = False  # or all processes' batches would need one length
        is_ours = data_collator is None and processing_class is not None
        if is_ours:
            check_tokenized(examples, task)
        collator = task.collator(processing_class) if is_ours else data_collator
        super().__init__(model, args, collator, train_dataset, eval_dataset, processing_class, **trainer_options)
        # Kept from the Trainer, whose scaling for accumulation changes when it sees one.
        self.hard_loss_func = compute_loss_func
        check_fit(task, Head.of(self.model), "student")
        if args.label_names and tuple(args.label_names) != task.label_names:
            raise DistillError(f"label_names is {args.label_names}. Drop it, and name the labels {task.label_names}.")
        self.label_names = list(task.label_names)
        self._set_up_teachers(teachers, teacher_processing_class, data_collator)

    def _set_up_teachers(self, teachers: list[Any], processors: Any, given_collator: Any) -> None:
        args, task, examples, dataset = self.args, self.task, self._examples, self.train_dataset
        stored = stored_teacher(self.model, args, task, dataset, examples)
        self.average = moving_average(self.model, args, self.model_init is not None)
        if self.average is not None:
            teachers, processors = [self.average.model], [self.processing_class]
            self.add_callback(self.average)
        self.loss_plan = LossPlan(
            args, bool(teachers or stored), lambda: self.state.global_step / max(self.state.max_steps, 1)
        )
        self.loss_plan.check(task)

        varies = task.varies(args, next(iter(examples), {}))
        may_repeat = not varies and task.repeats_batches(args) and args.teacher_device != SHARDED
        self.teachers = Teachers(
            teachers,
            processors,
            (self.model, self.processing_class or getattr(given_collator, "tokenizer", None)),
            examples,
            task,
            self.loss_plan,
            shortcuts=self.reads_are_known(),
            cached=not self.average and (args.teacher_cache == "on" or (args.teacher_cache == "auto" and may_repeat)),
            stored=stored,
        )
        self.teacher_model = self.teachers.models[0] if len(teachers) == 1 else self.teachers.models
        if self.teachers.own_views:
            self.data_collator = TeacherCollator(self.data_collator, self.teachers.own_views)
        if varies and given_collator is None and self.processing_class is not None:
            self.data_collator = VaryingCollator(
                self.data_collator, task, self.processing_class, args.data_seed or args.seed
            )
        self._epoch = Epoch()
        self.add_callback(self._epoch)
        self.add_callback(_EpochEnds(self.teachers))
        self.add_callback(Prefill(self.teachers.caches, lambda batch: self.teacher_outputs(batch).fetch()))

        self._past_first_step = not teachers
        self.fit_to_student()
        labels_alone = self.loss_plan.weights().keys() == {"hard"} and not (teachers and self.terms)
        check_dataset_labels(dataset, self.model, teachers, task, labels_alone and not varies)
        self.class_weights = None
        if args.class_weights is not None:
            weights = class_weights(args.class_weights, dataset, task.classes(self.model))
            self.class_weights = weights.to(args.device)

    def lineage(self) -> dict[str, Any]:
        if "data" not in self.provenance:
            self.provenance["data"] = describe_data(self.train_dataset)
        teachers = list(zip(self.teachers.models, self.teachers.fingerprints, self.teachers.weights))
        return describe_run(self.task, self.model, teachers, self.starting_args, self.state) | self.provenance

    def reads_are_known(self) -> bool:
        """Whether the loss is sure to read no more of a model than its outputs and the mapped features."""
        raise NotImplementedError

    def get_train_dataloader(self) -> Any:
        for_evaluation = self.data_collator
        if isinstance(for_evaluation, VaryingCollator):
            self.data_collator = replace(for_evaluation, epoch=self._epoch)
        try:
            return super().get_train_dataloader()
        finally:
            self.data_collator = for_evaluation

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        is_new = self._encoder and not isinstance(eval_dataset, str)
        return super().get_eval_dataloader(self._encoder(eval_dataset, False) if is_new else eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return super().get_test_dataloader(self._encoder(test_dataset, False) if self._encoder else test_dataset)

    def rewritten(self, batches: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not self.args.on_policy:
            return batches
        policy = OnPolicy(self.task, self._encoder.decoder, self.processing_class, self.teachers.models)
        with self.accelerator.autocast():
            return policy.applied(batches, self.accelerator.unwrap_model(self.model), self.args, self.state.global_step)

    def teacher_outputs(self, batch: Batch) -> TeacherOutputs:
        on_host = self.transfer.originals(batch)
        return TeacherOutputs(self.teachers, self._model_inputs(on_host) | self.task.derived(on_host), self.wanted)

    def student_outputs(self, model: nn.Module, batch: Batch, **options: Any) -> Any:
        """The batch must hold the task's derived keys."""
        inputs = {name: value for name, value in self._model_inputs(batch).items() if TEACHER_PREFIX not in name}
        return self.task.forward(model, self.shortcuts.model, inputs, self.input_names, **options)

    def _model_inputs(self, batch: Batch) -> dict[str, Any]:
        ours = (*self.label_names, *self.task.own_keys, REAL_ROWS, self.args.length_column_name)
        return {name: value for name, value in batch.items() if name not in ours}

    def run_models(self, model: nn.Module, batch: Batch, mapped: bool, hidden_states: bool) -> LossContext:
        """Run the student, with its `mapped` features or not. The teacher runs when a hook first reads its outputs."""
        teacher, student = self.teacher_outputs(batch), self.shortcuts.model
        batch = {**batch, **on_device(self.task.derived(self.transfer.originals(batch)), self.args.device)}
        projectors = self.projectors if mapped or hidden_states else None
        options = dict(projectors.capture.options) if projectors else {}
        if hidden_states and (self.input_names is None or depth(student)):
            options["output_hidden_states"] = True
        context = LossContext(
            batch, None, teacher, self.state.global_step, self.unit_masks(batch), self.loss_plan.temperature
        )
        # Accelerate's own autocast ends with `forward`, before the hook that runs the projectors.
        with self.accelerator.autocast(), self._shortcuts_taken(batch, projectors.capture.names if projectors else ()):
            if projectors is None:
                context.student = self.student_outputs(model, batch, **options)
            else:
                with projectors.running(student):
                    context.student = self.student_outputs(model, batch, **options)
                context.links, (context.features, context.projections) = (
                    projectors.links,
                    projectors.take(context.student),
                )
                check_tokens(context.features, self.task.state_mask(batch), "student")
        self._past_first_step = self._past_first_step or torch.is_grad_enabled()
        return context

    def _shortcuts_taken(self, batch: Batch, features: Any) -> ExitStack:
        taken, shortcuts = ExitStack(), self.shortcuts
        if self.reads_are_known() and not self.args.torch_compile:
            taken.enter_context(shortcuts.packed(features))
            taken.enter_context(shortcuts.channels_last())
        # These replay or trace the forward pass, at a time when the shortcuts are no longer there.
        replayed = recomputes_activations(within_peft(shortcuts.model)) or self.args.torch_compile
        if replayed or self.is_fsdp_enabled or self.is_deepspeed_enabled or not shortcuts.is_stock:
            return taken
        if torch.is_grad_enabled():
            taken.enter_context(attention_for_training(real_tokens(batch)))
        taken.enter_context(shortcuts.taken(first_token_only=self.reads_are_known() and shortcuts.can_skip(features)))
        return taken

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        if self._past_first_step:
            return super().training_step(model, inputs, num_items_in_batch)
        if (classes := self.task.classes(self.shortcuts.model)) and all(name in inputs for name in self.label_names):
            self.task.check_teacher(self.teacher_outputs(inputs), inputs, classes)
        with watching(self.teachers.models) as called:
            loss = super().training_step(model, inputs, num_items_in_batch)
        if not (called or self._past_first_step):
            raise DistillError(
                f"{type(self).__name__}.compute_loss never consulted the teacher, so nothing would be distilled. "
                "Override soft_loss, hard_loss, hidden_loss or extra_losses instead, or call super().compute_loss."
            )
        self._past_first_step = True
        return loss


class _EpochEnds(TrainerCallback):
    def __init__(self, teacher: Teacher) -> None:
        self.teacher = teacher

    def on_epoch_end(self, *_args: Any, **_kwargs: Any) -> None:
        self.teacher.end_epoch()

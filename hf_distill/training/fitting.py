"""All that depends on the student, which `model_init` replaces, or on settings that a search sets."""

import copy
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import safetensors.torch
import torch
from torch import Tensor, nn

from hf_distill.arguments import DistillationArguments
from hf_distill.calling import input_names, on_device, only, within_peft
from hf_distill.compat import recompute_without_reentry
from hf_distill.depths import layer_stacks
from hf_distill.errors import DistillError
from hf_distill.features.capture import HIDDEN, Capture
from hf_distill.features.projectors import Projectors
from hf_distill.losses import FEATURE_LOSSES
from hf_distill.serving.manifest import read_manifest
from hf_distill.shortcuts import Shortcuts
from hf_distill.tasks.base import Batch
from hf_distill.teachers.assemble import Teachers
from hf_distill.teachers.average import MovingAverage
from hf_distill.teachers.placing import PRECISIONS
from hf_distill.training.counting import CountingTrainer
from hf_distill.training.loss_plan import LossPlan
from hf_distill.training.mapping import map_features
from hf_distill.training.publishing import PublishingTrainer
from hf_distill.training.terms import Term

BESIDE_ADAPTERS = "beside_adapters.safetensors"
"""The projectors and any adopted head, since PEFT saves only what it added itself."""


class FittingTrainer(PublishingTrainer, CountingTrainer):
    args: DistillationArguments
    teachers: Teachers
    loss_plan: LossPlan
    average: MovingAverage | None
    projectors: Projectors | None = None
    terms: ClassVar[Mapping[str, Term]] = {}
    """A subclass's declarations, by the term's name: "soft", "hard", "hidden" or a key of `extra_losses`."""
    _examples: list[Any]
    _signature_columns: Any
    _fitted_to: object = None
    _adopted: Sequence[Tensor] = ()
    """What the task has added to the student."""

    def student_outputs(self, model: nn.Module, batch: Batch, **options: Any) -> Any:
        raise NotImplementedError

    def teacher_outputs(self, batch: Batch) -> Any:
        raise NotImplementedError

    def fit_to_student(self) -> None:
        self.starting_args = copy.copy(self.args)  # what is recorded, though a callback may go on to change them
        self.loss_plan.args = self.args
        student: Any = self.accelerator.unwrap_model(self.model)
        losses = self.loss_plan.on_features
        if self.teachers.models and any(HIDDEN in (term.reads or ()) for term in self.terms.values()):
            losses.append(FEATURE_LOSSES["hidden_mse"])  # it reads what `layer_pairs` holds
        self.shortcuts = Shortcuts(student)
        if self._fitted_to == (fitted_to := (student, losses, self.args.layer_map)):
            return
        self._fitted_to = fitted_to
        self.task.settle(student, self.processing_class)
        if self.is_fsdp_enabled and not (plugin := self.accelerator.state.fsdp_plugin).transformer_cls_names_to_wrap:
            # BERT's own list names its embeddings too, which Accelerate then shards twice and fails on.
            layers = {type(layer).__name__ for stack in layer_stacks(student).values() for layer in stack}
            plugin.transformer_cls_names_to_wrap = sorted(layers) or None
        if any(each.requires_grad and each.dtype in PRECISIONS.values() for each in student.parameters()):
            student.float()  # small updates would be rounded away; bf16=True gives the speed with fp32 weights
        if within_peft(student) is not student:  # its embeddings are frozen
            recompute_without_reentry(self.args, student)
        self.input_names, self.wanted, self.projectors = input_names(student), set(self.task.output_names), None
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.args.seed)
            given = set(student.parameters())
            self.task.adopt(self.task.load(student), self.teachers.models)
            self._adopted = [*self._adopted, *(each for each in student.parameters() if each not in given)]
            if losses:
                layer_map = self.args.layer_map or "uniform"
                self.projectors, features = map_features(student, self.teachers, layer_map, losses, self._probe)
                self.wanted |= features
                self.projectors.to(self.args.device)
                if self.projectors.capture.modules:
                    recompute_without_reentry(self.args, student)

    @torch.no_grad()
    def _probe(self, capture: Capture, wanted: Collection[str]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        if not self._examples:
            raise DistillError("The mapped modules' widths show only on an example. Give the trainer a train_dataset.")
        self._set_signature_columns_if_needed()
        kept = frozenset(self._signature_columns) if self.args.remove_unused_columns else None
        batch = on_device(dict(self.data_collator([only(each, kept) for each in self._examples[:2]])), self.args.device)
        student = self.shortcuts.model.to(self.args.device)
        modes = {module: module.training for module in student.modules()}
        with capture.recording():
            ours = capture.features(
                self.student_outputs(student.eval(), batch | self.task.derived(batch), **capture.options)
            )
        for module, was_training in modes.items():
            module.training = was_training
        return ours, self.teacher_outputs(batch).only(wanted)

    def _added(self) -> list[Tensor]:
        return [*self._adopted, *(self.projectors.parameters() if self.projectors is not None else ())]

    def _attach_projectors(self) -> None:
        if self.projectors is not None:
            self.projectors.attach(self.model)
        if self.optimizer is not None:  # built by the user, before these were there
            known = {each for group in self.optimizer.param_groups for each in group["params"]}
            self.optimizer.param_groups[0]["params"] += [each for each in self._added() if each not in known]

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self.fit_to_student()
        self.check_checkpoint(resume_from_checkpoint)
        if self.average is not None:
            self.average.load(Path(resume_from_checkpoint))
        self._attach_projectors()
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        self._load_added(resume_from_checkpoint)

    def _load_best_model(self) -> None:
        super()._load_best_model()
        self._load_added(str(self.state.best_model_checkpoint))

    def _load_added(self, checkpoint: str) -> None:
        if (path := Path(checkpoint, BESIDE_ADAPTERS)).exists():
            self.shortcuts.model.load_state_dict(safetensors.torch.load_file(path), strict=False)

    def _inner_training_loop(self, batch_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        """The one point that comes after `model_init` and a trial's values, and before DDP, in both versions."""
        self.reset_terms()
        checkpoint = kwargs.get("resume_from_checkpoint")
        totals = read_manifest(Path(checkpoint)).get("term_totals", {}) if checkpoint else {}
        self.balance.totals = {name: torch.tensor(each, device=self.args.device) for name, each in totals.items()}
        self.fit_to_student()
        self._attach_projectors()
        try:
            return super()._inner_training_loop(batch_size, *args, **kwargs)
        finally:
            # Sharded parameters cannot be taken out again; saving leaves them out by name.
            if self.projectors is not None and not (self.is_fsdp_enabled or self.is_deepspeed_enabled):
                self.projectors.detach(self.model)

    def save_resumable(self, checkpoint: Path, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        if within_peft(student := self.shortcuts.model) is not student:
            added = set(self._added())
            own = {name: weights[name] for name, each in student.named_parameters() if each in added}
            safetensors.torch.save_file(own, checkpoint / BESIDE_ADAPTERS)
        if self.average is not None:
            self.average.save(checkpoint)
        totals = {name: each.tolist() for name, each in self.balance.totals.items()}
        return {"term_totals": totals} if totals else {}

    def _set_signature_columns_if_needed(self) -> None:
        """The stock Trainer drops every column that the student does not read."""
        super()._set_signature_columns_if_needed()
        needed = [
            self.args.length_column_name,
            *self.task.example_columns,
            *self.task.label_names,
            *self.teachers.columns(),
        ]
        self._signature_columns = list(dict.fromkeys([*self._signature_columns, *needed]))

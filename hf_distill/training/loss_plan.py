"""Which terms the loss has, and their weights as the training goes on."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TrainerCallback

from hf_distill.errors import DistillError, listed
from hf_distill.losses import FEATURE_LOSSES, OUTPUT_LOSSES
from hf_distill.losses.registry import FeatureLoss
from hf_distill.parsing import LAYERS_FIRST
from hf_distill.tasks.base import Task

SETTINGS = ("temperature", "alpha", "hidden_weight")
LAYERS_FIRST_SHARE = 0.5


class LossPlan:
    """It reads the arguments afresh each time, since a search or a callback may change them."""

    def __init__(self, args: Any, has_teacher: bool, progress: Callable[[], float]) -> None:
        self.args, self.has_teacher, self.progress = args, has_teacher, progress

    @property
    def temperature(self) -> float:
        return self._now("temperature", self.args.temperature)

    @property
    def named(self) -> list[str]:
        """The terms that the arguments add by name."""
        scheduled = [name for name in self._schedule if name in OUTPUT_LOSSES | FEATURE_LOSSES]
        weighted = [name for name, weight in (self.args.losses or {}).items() if weight > 0]
        return list(dict.fromkeys(weighted + scheduled)) if self.has_teacher else []

    @property
    def on_features(self) -> list[FeatureLoss]:
        names = [self.args.hidden_loss if name == "hidden" else name for name in self.weights()]
        return [FEATURE_LOSSES[name] for name in names if name in FEATURE_LOSSES]

    def weights(self) -> dict[str, float]:
        """Now, for each term that counts at any time. One of weight 0 still runs, so that DDP misses no gradient."""
        if not self.has_teacher:
            return {"hard": 1.0}
        args = self.args
        alpha, alphas = self._now("alpha", args.alpha), self._ever("alpha", args.alpha)
        weights = {"soft": alpha} if max(alphas) > 0 else {}
        weights |= {"hard": 1 - alpha} if min(alphas) < 1 else {}
        if max(self._ever("hidden_weight", args.hidden_weight)) > 0:
            weights["hidden"] = self._now("hidden_weight", args.hidden_weight)
        weights |= {name: self._now(name, (args.losses or {}).get(name, 0)) for name in self.named}
        if args.schedule != LAYERS_FIRST:
            return weights
        is_early = self.progress() < LAYERS_FIRST_SHARE
        return {name: weight * (is_early == (name in ("hidden", *FEATURE_LOSSES))) for name, weight in weights.items()}

    def extra_weights(self, declared: Mapping[str, float]) -> dict[str, float]:
        """The same for a subclass's terms, which are known only once they have run."""
        if self.has_teacher and (unknown := self._schedule.keys() - {*SETTINGS, *self.named, *declared}):
            raise DistillError(f"schedule names {listed(unknown)}. Use {listed(SETTINGS)}, or the name of a loss.")
        return {name: self._now(name, weight) for name, weight in declared.items()}

    def check(self, task: Task) -> None:
        used = [self.args.soft_loss, self.args.hidden_loss, *self.named]
        if unsuited := [
            n for n in used if n in task.unsuited_losses or n in OUTPUT_LOSSES.keys() - {*task.soft_losses}
        ]:
            raise DistillError(
                f"The task {task.name} cannot take the loss {listed(unsuited)}. On its outputs, use "
                f"{listed(task.soft_losses)}."
            )
        if self.args.class_weights is not None and not task.takes_class_weights:
            raise DistillError(f"The task {task.name} has no classes to weigh against each other. Drop class_weights.")
        writing = [name for name in ("on_policy", "teacher_completions") if getattr(self.args, name)]
        if writing and not task.generates:
            raise DistillError(f"The task {task.name} writes no text. Drop {writing[0]}.")
        if self.args.on_policy and (self.args.soft_label_column or self.weights().keys() == {"hard"}):
            raise DistillError("on_policy needs a teacher model, and an alpha above 0. Give it those, or drop it.")
        if self.args.soft_label_column and self.on_features:
            raise DistillError("Stored soft labels have no hidden states. Use no term on features, or use a teacher.")
        if self.has_teacher and self.args.schedule == LAYERS_FIRST and not self.on_features:
            raise DistillError(f"schedule={LAYERS_FIRST!r} needs a term on features. Set hidden_weight above 0.")

    @property
    def _schedule(self) -> Mapping[str, Any]:
        return self.args.schedule if isinstance(self.args.schedule, dict) else {}

    def _now(self, name: str, otherwise: float) -> float:
        shares, values = zip(*self._schedule.get(name, [(0, otherwise)]))
        return float(np.interp(self.progress(), shares, values))

    def _ever(self, name: str, otherwise: float) -> list[float]:
        return [value for _, value in self._schedule.get(name, [(0, otherwise)])]


class Balance(TrainerCallback):
    """Each term's mean over the finished steps and all processes. So it is the same however a step is split."""

    def __init__(self, mean_over_processes: Callable[[Tensor], Tensor]) -> None:
        self.mean_over_processes = mean_over_processes
        self.step: dict[str, Tensor] = {}
        self.totals: dict[str, Tensor] = {}
        """A term's sum, and the number of steps in which it had anything to score."""

    def balanced(self, weights: Mapping[str, float]) -> dict[str, Any]:
        """Until a term has a mean, as in the first step, its weight stays as it is."""
        scales = {name: torch.where(total > 0, steps / total, 1) for name, (total, steps) in self.totals.items()}
        return {name: weight * scales.get(name, 1) for name, weight in weights.items()}

    def add(self, shares: Mapping[str, Tensor]) -> None:
        for name, share in shares.items():
            self.step[name] = self.step.get(name, 0) + share.abs()

    def on_step_end(self, *_args: Any, **_kwargs: Any) -> None:
        if self.step:
            for name, mean in zip(self.step, self.mean_over_processes(torch.stack(list(self.step.values())))):
                self.totals[name] = self.totals.get(name, 0) + torch.stack([mean, mean > 0])
            self.step = {}

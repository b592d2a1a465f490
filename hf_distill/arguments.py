"""The settings of distillation, each declared once: as a field, a flag and a key of a config file."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from accelerate.utils import parse_flag_from_env
from transformers import TrainingArguments

from hf_distill import parsing
from hf_distill.console import say
from hf_distill.errors import DistillError, listed
from hf_distill.losses import FEATURE_LOSSES, OUTPUT_LOSSES
from hf_distill.serving.sequences import Sampling

SHARDED = "sharded"
_say_once = cache(say)


def option(default: Any, description: str, **parser_options: Any) -> Any:
    """A dataclass field with the help text that `HfArgumentParser` shows for its flag."""
    return field(default=default, metadata={"help": description, **parser_options})


def check_teacher_dtype(name: str | None) -> None:
    if name not in (None, "bf16", "fp16"):
        raise DistillError(f"teacher_dtype is {name!r}. Use 'bf16' or 'fp16'.")


@dataclass
class DistillationArguments(TrainingArguments):
    """`TrainingArguments` and the settings of `alpha * soft + (1 - alpha) * hard + hidden_weight * hidden`."""

    task: str | None = option(None, "One of those in docs/tasks.md. Default: inferred from the teacher and the data.")
    temperature: float = option(4.0, "Softens both models' probabilities in the soft term.")
    alpha: float = option(0.7, "Weight of the teacher's soft labels; the hard labels get 1 - alpha.")
    hidden_weight: float = option(0.0, "Weight of the hidden term, which compares the mapped layers.")
    soft_loss: str | None = option(None, f"The soft term: {', '.join(OUTPUT_LOSSES)}. Default: the task's own.")
    jsd_beta: float = option(0.5, "The teacher's weight in the loss jsd.")
    hidden_loss: str = option("hidden_mse", f"The hidden term: {', '.join(FEATURE_LOSSES)}.")
    # HfArgumentParser reads a flag as the second member of its union, here as text.
    losses: dict[str, float] | str | None = option(
        None, "More terms of either kind, each with its weight; as a flag cosine=2,attention_kl=0.5."
    )
    schedule: dict[str, Any] | str | None = option(
        None,
        "'layers_first', or the values that temperature, alpha, hidden_weight or a term's weight pass through; "
        "as a flag temperature=8:2,hidden_weight=1:1:0.",
    )
    balance_losses: bool = option(False, "Divide each term by its mean so far, so that the weights are its share.")
    layer_map: list[tuple[Any, Any]] | str | None = option(
        "uniform",
        "Layers that are compared: 'uniform', 'last', or (student, teacher) pairs of layer numbers or module names, "
        "as a flag 1:4,2:8. 0 is the embedding output.",
    )
    class_weights: list[float] | str | None = option(
        None, "Weights of the classes in the hard term: 'balanced', or one for each class, as a flag 1,5,2."
    )
    teacher_weights: list[float] | None = option(None, "One weight for each teacher. Default: equal.")
    teacher_ema: float | None = option(None, "Learn from a moving average of the student, with this decay: 0.999, say.")
    soft_label_column: str | None = option(None, "Learn from the probabilities in this column, in place of a teacher.")
    teacher_text_column: str | None = option(None, "The column that the teacher reads, if not the student's input.")
    on_policy: float = option(0.0, "For a language model: the share of steps that train on the student's own text.")
    teacher_completions: bool = option(False, "For a language model: train on the teacher's text, not the data's.")
    sampling_temperature: float | None = option(None, "For those two. Default: 1 for the student, 0 for the teacher.")
    max_new_tokens: int = option(128, "The most that either writes for a row.")
    teacher_dtype: str | None = option(None, "'bf16' or 'fp16' halves the teacher's memory. Default: as it is.")
    teacher_device: str | None = option(
        None, f"A device such as cuda:1, or '{SHARDED}' across the processes. Default: the student's."
    )
    teacher_cache: str = option(
        "auto", "'on' stores the teacher's outputs; 'auto' too, until inputs prove not to repeat; 'off' never."
    )
    teacher_cache_dir: str | None = option(None, "The cache's folder. Default: teacher_cache in output_dir.")
    teacher_cache_max_gb: float = option(16.0, "Cap on the cache's whole folder.")
    text_column: str | None = option(None, "Column of the texts, where that is ambiguous.")
    text_pair_column: str | None = option(None, "Column of the second text of each pair.")
    augment_images: bool = option(True, "Crop and mirror each training image at random.")
    max_length: int | None = option(None, "Tokens kept of each text that we tokenize. Default: the model's limit.")

    def __post_init__(self) -> None:
        for name in ("temperature", "alpha", "hidden_weight", "teacher_cache_max_gb"):
            setattr(self, name, parsing.setting(name, getattr(self, name)))
        self.layer_map = parsing.layer_map(self.layer_map)
        self.losses, self.schedule = parsing.losses(self.losses) or None, parsing.schedule(self.schedule) or None
        _check_losses("soft_loss", [self.soft_loss] if self.soft_loss else [], OUTPUT_LOSSES)
        _check_losses("hidden_loss", [self.hidden_loss], FEATURE_LOSSES)
        _check_losses("losses", self.losses or (), OUTPUT_LOSSES | FEATURE_LOSSES)
        if self.class_weights not in (None, "balanced"):
            given = self.class_weights.split(",") if isinstance(self.class_weights, str) else self.class_weights or []
            self.class_weights = [
                parsing.number("class_weights", each, "of 0 or more for each class, or 'balanced'") for each in given
            ]
        if self.teacher_weights is not None:
            self.teacher_weights = [
                parsing.number("teacher_weights", each, "of 0 or more") for each in self.teacher_weights
            ]
        if self.teacher_ema is not None and not 0 < self.teacher_ema < 1:
            raise DistillError(f"teacher_ema is {self.teacher_ema!r}. Use a decay between 0 and 1, such as 0.999.")
        if self.teacher_cache not in ("auto", "on", "off"):
            raise DistillError(f"teacher_cache is {self.teacher_cache!r}. Use 'auto', 'on' or 'off'.")
        if self.max_length is not None and self.max_length < 4:
            raise DistillError(f"max_length is {self.max_length}, which leaves no room for text. Use 4 or more.")
        if self.hub_strategy in ("checkpoint", "all_checkpoints"):
            raise DistillError(
                "This hub_strategy would upload checkpoints, and only the student's own files are ever pushed. "
                "Use 'every_save' or 'end'."
            )
        self._check_writing()
        self._check_placing()
        super().__post_init__()
        self._check_sharding()
        if super().n_gpu > 1:
            _say_once(f"Training uses one of {super().n_gpu} GPUs. Start it with `accelerate launch` to use them all.")

    @property
    def n_gpu(self) -> int:
        """Never several for a process. `DataParallel` would multiply the batch, and cannot run a language model."""
        return min(1, int(super().n_gpu))

    def _check_writing(self) -> None:
        self.on_policy, self.jsd_beta = float(self.on_policy), float(self.jsd_beta)
        if not 0 <= self.on_policy <= 1:
            raise DistillError(f"on_policy is {self.on_policy}. Use a share from 0 to 1.")
        if not 0 < self.jsd_beta < 1:
            raise DistillError(f"jsd_beta is {self.jsd_beta}. Use a weight between 0 and 1, or 'kl' or 'reverse_kl'.")
        Sampling(self.max_new_tokens, self.sampling_temperature or 0)

    def _check_placing(self) -> None:
        check_teacher_dtype(self.teacher_dtype)
        if self.teacher_ema and (self.teacher_dtype or self.teacher_device):
            raise DistillError("A moving average stays beside the student. Drop teacher_dtype and teacher_device.")
        if self.teacher_device == SHARDED and self.teacher_cache == "on":
            raise DistillError(
                "A sharded teacher runs on all processes in step, which rules out teacher_cache='on'. Drop that, or "
                "use teacher_dtype in place of sharding."
            )

    def _check_sharding(self) -> None:
        """These settings act on every model that is loaded, and would leave a teacher without its weights."""
        if getattr(self.deepspeed_plugin, "zero_stage", None) == 3:
            raise DistillError("ZeRO stage 3 would take the teacher apart as it loads. Use stage 2, or FSDP2.")
        if all(map(parse_flag_from_env, ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING"))):
            raise DistillError(
                "With fsdp_cpu_ram_efficient_loading, only the first process would load the teacher's weights. "
                "Set it to false."
            )
        if self.teacher_ema and (self.fsdp or self.deepspeed_plugin or parse_flag_from_env("ACCELERATE_USE_FSDP")):
            raise DistillError("teacher_ema follows one whole student. Drop FSDP or DeepSpeed, or drop it.")


def _check_losses(setting: str, names: Iterable[str], known: Collection[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise DistillError(f"{setting} names {listed(unknown)}. Use one of {listed(known, most=30)}.")

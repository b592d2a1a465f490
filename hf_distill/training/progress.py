"""One bar for a training run, in place of the Trainer's bars and printed dictionaries."""

from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from hf_distill.console import progress


class ProgressBar(TrainerCallback):
    def __init__(self, description: str, metric: str) -> None:
        self.description, self.metric = description, metric
        self.figures: dict[str, str] = {}

    def install(self, trainer: Trainer) -> None:
        trainer.remove_callback(PrinterCallback)
        trainer.remove_callback(ProgressCallback)
        trainer.add_callback(self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.first_step = state.global_step
        self.bar = progress(self.description, total=state.max_steps, done=state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == self.first_step + 1:
            self.bar.unpause()  # the teacher's pass came with this step, and would skew the time left
        self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if "loss" in logs:
            self.figures["loss"] = f"{logs['loss']:.3f}"
        if (score := logs.get(f"eval_{self.metric}")) is not None:
            self.figures[f"validation {self.metric}"] = f"{100 * score:.2f}"
        self.bar.set_postfix_str(", ".join(f"{name} {value}" for name, value in self.figures.items()), refresh=False)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.close()

"""Checkpoints that bound what an interruption can cost."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

STEPS_BETWEEN_CHECKPOINTS = 500


class RegularCheckpoints(TrainerCallback):
    """Saves within long epochs too, and sees to it that the best evaluation always has a checkpoint to go back to."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.best_model_checkpoint:  # resumed, perhaps in a folder that has moved
            state.best_model_checkpoint = str(Path(args.output_dir, Path(state.best_model_checkpoint).name))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step >= state.max_steps and args.eval_strategy == "steps":
            control.should_evaluate = True  # transformers 4 would leave the last steps unscored
        # A checkpoint at an epoch's end must follow that epoch's evaluation, or a resumed run would skip it.
        due = state.global_step % STEPS_BETWEEN_CHECKPOINTS == 0 and state.epoch % 1
        if args.save_strategy != "no" and (due or control.should_evaluate):
            control.should_save = True


def last_whole_checkpoint(folder: Path, processes: int, may_delete: bool) -> str | None:
    """The Trainer writes a checkpoint in place, so an interruption can leave the newest one half written.

    One of the very last step is passed over too: resuming from it, the Trainer may take a step too many.
    """
    for checkpoint in sorted(folder.glob("checkpoint-*"), key=lambda path: -int(path.name.split("-")[1])):
        try:
            state = json.loads((checkpoint / "trainer_state.json").read_bytes())  # the first process writes it last
            generators = [path for path in checkpoint.glob("rng_state*.pth") if path.stat().st_size]
            if len(generators) >= processes and state["global_step"] < state["max_steps"]:
                return str(checkpoint)
        except OSError, ValueError:
            pass
        if may_delete:
            shutil.rmtree(checkpoint)
    return None

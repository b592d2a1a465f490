"""Checkpoints that bound what an interruption can cost."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

STEPS_BETWEEN_CHECKPOINTS = 500


class RegularCheckpoints(TrainerCallback):
    """Saves within long epochs too."""

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.save_strategy == "epoch" and state.global_step % STEPS_BETWEEN_CHECKPOINTS == 0 and state.epoch % 1:
            control.should_save = True


def last_whole_checkpoint(folder: Path, processes: int, may_delete: bool) -> str | None:
    """The Trainer writes a checkpoint in place, so an interruption can leave the newest one half written."""
    for checkpoint in sorted(folder.glob("checkpoint-*"), key=lambda path: -int(path.name.split("-")[1])):
        try:
            json.loads((checkpoint / "trainer_state.json").read_bytes())  # the first process writes it last
            if len([path for path in checkpoint.glob("rng_state*.pth") if path.stat().st_size]) >= processes:
                return str(checkpoint)
        except (OSError, ValueError):
            pass
        if may_delete:
            shutil.rmtree(checkpoint)
    return None

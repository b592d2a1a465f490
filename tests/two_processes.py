"""Run by `torchrun`: trains each case on two processes, and saves what each of them ends with."""

import os
import sys
from pathlib import Path

import torch

from hf_distill.compat import GROUP_BY_LENGTH
from tests import every_task, tiny

# Adam has a state to resume; with so large an epsilon it does not hide an error of scale.
# name: (accumulation steps on each of the two processes, options)
CASES = {
    "plain": (1, {}),
    "accumulated": (4, GROUP_BY_LENGTH),
    "checkpointed": (1, {"gradient_checkpointing": True}),
    "resumed": (
        2,
        {"save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch", "adam_epsilon": 1.0, **GROUP_BY_LENGTH},
    ),
}


def run_case(case, batch_size, accumulation, folder):
    def build():
        # 37 rows leave a last step of 5, which Accelerate fills up with repeated rows.
        return tiny.trainer(
            train_dataset=tiny.dataset(37, unlabelled_every=3),
            hidden_weight=0.5,
            num_train_epochs=2,
            learning_rate=0.01,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=accumulation,
            output_dir=str(folder / case),
            **CASES[case][1],
        )

    trainer = build()
    trainer.train()
    if case == "resumed":
        trainer.accelerator.wait_for_everyone()
        trainer = build()
        trainer.train(str(folder / case / "checkpoint-4"))
    names = ("loss", "soft_loss", "hard_loss", "hidden_loss")
    scored = trainer.predict(tiny.dataset(17, unlabelled_every=4))
    return {
        "weights": tiny.weights(trainer),
        "log": [dict(zip(names, values)) for values in zip(*(tiny.logged(trainer, name) for name in names))],
        "eval_loss": scored.metrics["test_loss"],
        "predictions": scored.predictions,
    }


def run_task(task, batch_size, folder, resumed=False):
    """With balancing, and with a feature that a hook captures. The checkpoint is in the middle of an epoch."""
    options = {
        "hidden_weight": 0.5,
        "losses": every_task.hooked_loss(task),
        "balance_losses": True,
        "learning_rate": 0.002,
    }
    options |= {"per_device_train_batch_size": batch_size, "num_train_epochs": 2, "output_dir": str(folder / task)}
    trainer = every_task.trained(task, 21, save_strategy="steps", save_steps=3, **options)
    if resumed:
        trainer.accelerator.wait_for_everyone()
        trainer = every_task.trainer(task, 21, **options)
        trainer.train(str(folder / task / "checkpoint-3"))
    return {"weights": tiny.weights(trainer), "eval_loss": trainer.evaluate(every_task.dataset(task, 11))["eval_loss"]}


if __name__ == "__main__":
    results = Path(sys.argv[1])
    for name, (steps, _) in CASES.items():
        torch.save(run_case(name, 8 // steps, steps, results), results / f"{name}-{os.environ['RANK']}.pt")
    for name in every_task.NAMES:
        torch.save(run_task(name, 8, results, resumed=True), results / f"{name}-{os.environ['RANK']}.pt")
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads can abort an interpreter that shuts down straight after a collective

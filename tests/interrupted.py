"""Runs the command line again and again, in forked children that are killed at chosen moments.

Forking spares each attempt the seconds that importing torch takes.
"""

import os
import signal
import sys
from pathlib import Path

import torch
from transformers import TrainerState

from hf_distill.cli import main
from hf_distill.deploy import convert, export
from hf_distill.report import files
from hf_distill.training import checkpoints
from hf_distill.training.progress import ProgressBar
from hf_distill.workflows import run

# Each is (object, function, when to die as it is called), in the order in which a run gets there.
MOMENTS = [
    (
        ProgressBar,
        "on_step_end",
        lambda _, args, state, *a, **k: "teacher" in args.output_dir and state.global_step == 5,
    ),
    (Path, "rename", lambda _, target: target.name == "teacher"),
    (
        ProgressBar,
        "on_step_end",
        lambda _, args, state, *a, **k: "student" in args.output_dir and state.global_step == 3,
    ),
    (TrainerState, "save_to_json", lambda state, path: "student" in path and state.global_step == 8),
    (run.Run, "finish_stage", lambda _, stage, *outcome: stage == "student"),
    (torch, "save", lambda _, path: "baseline" in str(path) and "checkpoint-8" in str(path)),
    (export, "verify", lambda *_: True),
    (files, "write_text", lambda path, _: path.name == "report.json"),
]


def die_at(owner, name, is_due):
    original = getattr(owner, name)

    def replacement(*args, **kwargs):
        if is_due(*args, **kwargs):
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args, **kwargs)

    setattr(owner, name, replacement)


def attempt(words, moment=None):
    if (child := os.fork()) == 0:
        if moment:
            die_at(*moment)
        main(words)
        sys.stdout.flush()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    checkpoints.STEPS_BETWEEN_CHECKPOINTS = 2
    convert.export_backend()
    for each in MOMENTS:
        assert attempt([*sys.argv[1:], "--output_dir", "killed"], each) == -signal.SIGKILL, each
    for folder in ("killed", "whole"):
        assert attempt([*sys.argv[1:], "--output_dir", folder]) == 0

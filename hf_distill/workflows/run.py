"""One run: its settings, its folder, and the record that lets the same command go on after an interruption."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_distill.atomic import write_text
from hf_distill.console import is_main_process, say
from hf_distill.errors import DistillError
from hf_distill.tasks.base import Task
from hf_distill.workflows.config import names_of, plain_settings
from hf_distill.workflows.defaults import student_arguments
from hf_distill.workflows.folder import RunFolder, wait_for_everyone
from hf_distill.workflows.settings import split_settings

FORMAT_VERSION = 1
# None of these changes what is trained. The models and the data are compared by content, not by name.
FREE_TO_CHANGE = (
    *("output_dir", "overwrite", "threads", "teacher_cache", "teacher_cache_dir", "teacher_cache_max_gb"),
    *("push_to_hub", "hub_model_id", "hub_token", "hub_private_repo", "hub_revision", "onnx"),
    *("max_drop", "max_latency_ms", "max_size_mb", "max_minutes", "metric", "ood_data", "baseline", "automatic"),
    *("teacher", "student", "data", "unlabeled_data", "small_models"),
)


class Run:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = dict(given)
        """All that the user set. The stages add what they chose, for config.yaml."""
        self.settings, self.training = split_settings(given)
        self.set_by_the_user = plain_settings(given).keys() - names_of(self.settings.automatic or ())
        self.folder = folder = RunFolder(Path(given["output_dir"]))
        self.args = self.arguments({}, folder.student)
        self.notes = list(self.settings.notes or ())
        self.done: dict[str, Any] = {}
        """The finished stages, each with whatever a later one needs from it."""
        self.identity: dict[str, Any] = {}
        self._record = folder.work / "progress.json"
        self._assistants = list(map(folder.assistant, self.settings.assistant_layers or ()))
        models = (folder.teacher, folder.student, folder.baseline, *self._assistants)
        self._checkpoints = [
            *map(folder.checkpoints, models),
            *(folder.old_candidates() if self.settings.is_budget else ()),
        ]
        self._is_resumed = False

    def settle(self, task: Task) -> None:
        """Once the task is known, its defaults go beneath the user's settings."""
        self.settings, self.training = split_settings({**task.defaults, **self.given, "task": task.name})
        self.args = self.arguments({}, self.folder.student)

    def arguments(self, defaults: Mapping[str, Any], target: Path) -> Any:
        """For a student that is to be saved in `target`."""
        return student_arguments({**defaults, **self.training}, self.folder.checkpoints(target), self.folder.cache)

    def stage(self, target: Path) -> str:
        return target.relative_to(self.folder.root).as_posix()

    def check_start(self) -> None:
        """Refuse a finished run's folder at once, before any model is loaded."""
        if not self._record.exists():
            self._claim_folder()
        self.check_unread(self.folder.student, self.folder.baseline, *self._assistants, *self._checkpoints)

    def check_unread(self, *replaced: Path) -> None:
        """After an interruption the same command would start from the replacement, and the original be lost."""
        settings = self.settings
        for source in (*settings.teachers, settings.student, *(settings.small_models or ())):
            if isinstance(source, str | Path) and any(
                Path(source).expanduser().resolve().is_relative_to(each.resolve()) for each in replaced
            ):
                raise DistillError(f"This run would replace {source}, which it reads. Choose another --output_dir.")

    def recall(self, contents: Mapping[str, Any]) -> None:
        """Take up the folder's unfinished run if this is the same one. `contents` fingerprints the models and data."""
        chosen = {name: value for name, value in plain_settings(self.given).items() if name not in FREE_TO_CHANGE}
        machine = {"bf16": self.args.bf16, "fp16": self.args.fp16, "number of processes": self.args.world_size}
        self.identity = chosen | machine | dict(contents)
        saved = json.loads(self._record.read_bytes()) if self._record.exists() else {"identity": {}}
        before = saved["identity"]
        self._is_resumed = before == self.identity
        if self._is_resumed:
            self.done = {stage: kept for stage, kept in saved["done"].items() if (self.folder.root / stage).is_dir()}
            say(f"Going on with the unfinished run in {self.folder.root}.")
            return
        changed = sorted(name for name in {*before, *self.identity} if before.get(name) != self.identity.get(name))
        self._claim_folder(f", from an unfinished run with another {' and '.join(changed)}" if before else "")

    def begin(self) -> None:
        """The first change to the folder. A new run clears what it must not take up from an old one."""
        if self._is_resumed:
            return
        wait_for_everyone()  # until all have read the old state
        if is_main_process():
            for file in (self._record, self.folder.trials):
                file.unlink(missing_ok=True)
            for folder in self._checkpoints:
                shutil.rmtree(folder, ignore_errors=True)
        self._save()
        wait_for_everyone()

    def claim(self, *results: Path, reason: str = "") -> None:
        """Refuse to write over an earlier run's work, unless the user has asked for that."""
        if not self.settings.overwrite:
            self.folder.check_free(*results, reason=reason)

    def finish_stage(self, stage: str, outcome: Any = True) -> None:
        self.done[stage] = outcome
        self._save()

    def finish(self) -> None:
        self._record.unlink()

    def reopen(self, *stages: str) -> None:
        """In place of `finish`, so that the same command goes on and does these stages again."""
        self.done = {stage: kept for stage, kept in self.done.items() if stage not in stages}
        self._save()

    def _claim_folder(self, reason: str = "") -> None:
        folder = self.folder
        self.claim(
            folder.student,
            folder.baseline,
            folder.config,
            folder.trials,
            folder.report,
            folder.page,
            *self._assistants,
            *self._checkpoints,
            reason=reason,
        )

    def _save(self) -> None:
        if is_main_process():
            record = {"format_version": FORMAT_VERSION, "identity": self.identity, "done": self.done}
            write_text(self._record, json.dumps(record))

"""One run's settings and folder, checked."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hf_distill.workflows.folder import RunFolder
from hf_distill.workflows.settings import checkpoint_to_resume, split_settings, student_arguments


class Run:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = dict(given)
        """All that the user set. The stages add what they chose, for config.yaml."""
        self.settings, self.training = split_settings(given)
        self.folder = RunFolder(Path(given["output_dir"]))
        self.args = student_arguments(self.training, self.folder.student_checkpoints, self.folder.cache)
        self.resume = checkpoint_to_resume(self.args.resume_from_checkpoint)
        self.notes = list(self.settings.notes or ())
        self.claim(
            self.folder.student, self.folder.config, self.folder.report, checkpoints=self.folder.student_checkpoints
        )

    def claim(self, *results: Path, checkpoints: Path) -> None:
        """Refuse to write over an earlier run's work, unless the user has asked for that."""
        if not self.settings.overwrite:
            self.folder.check_free(*results, *([] if self.resume else [checkpoints]))

"""What leaves the trainer: checkpoints, the saved student and pushes to the Hub."""

import logging
import os
import shutil
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor
from transformers import Trainer
from transformers.utils import PushInProgress

from hf_distill.deploy.export import copy_export, drop_stale_export, export_onnx, is_exported
from hf_distill.features.projectors import without_projectors
from hf_distill.hub.card import CARD, CARD_KEYWORDS, has_own_card, write_card
from hf_distill.hub.lineage import check_same_run
from hf_distill.hub.push import create_repository, push_student
from hf_distill.models import runs_its_own_code
from hf_distill.serving.manifest import read_manifest, write_manifest
from hf_distill.students.adapters import merged
from hf_distill.tasks.base import Task


class PublishingTrainer(Trainer):
    args: Any
    task: Task
    provenance: dict[str, Any]
    """Entries of `distillation.json` that the caller knows better than the trainer."""
    push_in_progress: Any = None
    _saving_checkpoint = False

    def lineage(self) -> dict[str, Any]:
        """The content of `distillation.json`."""
        raise NotImplementedError

    def save_resumable(self, checkpoint: Path, weights: Mapping[str, Tensor]) -> dict[str, Any]:
        """Write what only a checkpoint holds, and return the part of it that goes in `distillation.json`."""
        raise NotImplementedError

    def save_model(self, output_dir: str | os.PathLike[str] | None = None, _internal_call: bool = False) -> None:
        """Save a plain transformers model, its tokenizer, `distillation.json` and a model card."""
        self._save_whole(os.fspath(output_dir or self.args.output_dir), _internal_call, may_push=not _internal_call)

    def _save_whole(self, folder: str, is_checkpoint: bool, may_push: bool) -> None:
        self._saving_checkpoint = is_checkpoint
        if self.is_fsdp_enabled and "FULL" not in str(self.accelerator.state.fsdp_plugin.state_dict_type):
            self._save(folder, self.accelerator.get_state_dict(self.model))  # the Trainer would write nothing
        super().save_model(folder, _internal_call=not may_push)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Unlike the stock method, this writes no `training_args.bin`, which would hold `hub_token` in clear."""
        if not self.args.should_save:
            return
        folder = Path(output_dir or self.args.output_dir)
        folder.mkdir(parents=True, exist_ok=True)
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        weights = model.state_dict() if state_dict is None else state_dict
        if not self._saving_checkpoint:
            model, weights = merged(model, without_projectors(weights), self.task)
        is_users_card = has_own_card(folder)
        self.task.save(model, weights, folder, self._saving_checkpoint)
        if not is_users_card:  # PEFT writes a card too, which would pass for the user's
            (folder / CARD).unlink(missing_ok=True)
        tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        state = self.save_resumable(folder, weights) if self._saving_checkpoint else {}
        write_manifest(folder, self.lineage() | drop_stale_export(folder) | state)
        if not self._saving_checkpoint:
            write_card(folder)

    def check_checkpoint(self, checkpoint: str) -> None:
        check_same_run(read_manifest(Path(checkpoint)), self.lineage(), checkpoint)

    def create_model_card(self, *_args: Any, **_kwargs: Any) -> None:
        """Write our card, not the stock one, beside a student that was saved in `output_dir`."""
        folder = Path(self.args.output_dir)
        if self.is_world_process_zero():
            write_manifest(folder, read_manifest(folder) | self.lineage())
            write_card(folder)

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        if self.is_world_process_zero():
            name = self.args.hub_model_id or Path(self.args.output_dir).resolve().name
            private = self.args.hub_private_repo if private is None else private
            self.hub_model_id = create_repository(name, token or self.args.hub_token, private, self.args.hub_revision)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        *,
        onnx: bool = True,
        **card: Any,
    ) -> Any:
        """Save the student in `output_dir` and upload its own files, with `onnx/` unless `onnx=False`.

        A new repository is private by default. Of the Trainer's keywords for the card, `language`, `license`, `tags`
        and `dataset_tags` are used; the card takes the rest from the run itself.
        """
        if chosen := {name: card[name] for name in CARD_KEYWORDS if card.get(name)}:
            self.provenance["card"] = chosen
        self._save_student(self.args.output_dir)  # first, so that a failed push loses nothing
        if self.hub_model_id is None:
            self.init_hf_repo(token, private)
        return self._upload(commit_message, blocking, token, revision, onnx)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """In the background, and a failure does not end the training."""
        if self.args.hub_strategy == "end":
            return
        if upload := self._upload(f"Training in progress, step {self.state.global_step}", blocking=False):
            upload.add_done_callback(_warn_of_failure)

    def _upload(
        self,
        message: str | None,
        blocking: bool,
        token: str | None = None,
        revision: str | None = None,
        onnx: bool = False,
    ) -> Any:
        # Staged apart from `output_dir`, which holds the cache and the checkpoints.
        with ExitStack() as cleanup:
            staging = Path(cleanup.enter_context(TemporaryDirectory(prefix="hf_distill_push_")))
            own = Path(self.args.output_dir)
            if onnx and self.is_world_process_zero():
                copy_export(own, staging)  # it may have been tuned on data; the save drops it if it is stale
            self._save_student(staging)
            if not self.is_world_process_zero():
                return None
            if has_own_card(own):
                shutil.copy(own / CARD, staging)
            if onnx and not is_exported(staging):
                model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
                module = None if hasattr(model, "save_pretrained") else model
                export_onnx(staging, module=module, trust_remote_code=runs_its_own_code(model))
            if self.push_in_progress is not None:
                self.push_in_progress.wait_until_done()  # or older weights could land on top of these
            token, revision = token or self.args.hub_token, revision or self.args.hub_revision
            result = push_student(staging, str(self.hub_model_id), token, revision, message, blocking)
            if isinstance(result, Future):
                self.push_in_progress = PushInProgress([result])
                later = cleanup.pop_all()
                result.add_done_callback(lambda _: later.close())
            return result

    def _save_student(self, folder: str | Path) -> None:
        """`save_model`, without the push that it starts when `push_to_hub` is set."""
        self._save_whole(os.fspath(folder), is_checkpoint=False, may_push=False)


def _warn_of_failure(upload: Future[Any]) -> None:
    if error := upload.exception():
        logging.getLogger(__name__).warning("A push during training failed, and training goes on: %s", error)

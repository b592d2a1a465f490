"""A cached step on a device. The meta device stands in where there is no GPU: its values cannot be read at all."""

from contextlib import ExitStack, nullcontext
from types import SimpleNamespace

import pytest
import torch
from accelerate.state import AcceleratorState
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TrainerCallback

from hf_distill import DistillError
from hf_distill.teachers import resident
from hf_distill.teachers.placing import computing_dtype
from hf_distill.teachers.resident import ResidentRows
from hf_distill.teachers.store import RowStore
from hf_distill.training.terms import FiniteCheck
from hf_distill.training.transfer import Transfer
from tests import tiny

OPTIONS = {
    "hidden_weight": 1,
    "layer_map": [(1, 2)],
    "per_device_train_batch_size": 4,
    "num_train_epochs": 3,
    "logging_strategy": "no",
    "logging_nan_inf_filter": False,
    "max_grad_norm": 1.0,
}
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class SecondEpochEnded(Exception):
    pass


class NoWaiting(TorchDispatchMode):
    """Fails at a copy between host and device that would block. Reading a value fails by itself."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is torch.ops.aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            assert kwargs.get("non_blocking")
        if operator is torch.ops.aten.copy_.default and args[1].is_meta and args[0].is_cpu:
            assert args[2:] == (True,)
            return args[0]
        return operator(*args, **kwargs)


@pytest.fixture
def _fresh_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.usefixtures("_fresh_accelerator")
def test_a_cached_step_never_waits_for_the_device_and_reads_no_file(monkeypatch):
    reordered = {"classes": tiny.CLASSES[::-1]}
    tiny.trained(teacher_model=tiny.teacher(**reordered), **OPTIONS)  # fills the file, which a meta teacher cannot
    trainer = tiny.trainer(teacher_model=tiny.teacher(**reordered), **OPTIONS)
    monkeypatch.setattr(resident, "device_memory", lambda _: (10**9, 10**9))
    meta, (cache,) = torch.device("meta"), trainer.teachers.caches
    trainer.accelerator.state.device = trainer.args.distributed_state.device = meta
    monkeypatch.setattr(type(trainer.args), "device", meta)
    cache.resident = ResidentRows(meta)
    for module in (trainer.model, trainer.projectors):
        module.to(meta)
    rows_read, read = [], RowStore.read
    monkeypatch.setattr(RowStore, "read", lambda store, keys: rows_read.extend(keys) or read(store, keys))
    monkeypatch.setattr("hf_distill.trainer.autocast", lambda *_: nullcontext())  # the meta device has none
    guard = ExitStack()

    class SecondEpoch(TrainerCallback):
        def on_epoch_begin(self, args, state, control, **kwargs):
            if state.epoch == 1:
                guard.enter_context(NoWaiting())
            if state.epoch == 2:
                raise SecondEpochEnded

    trainer.add_callback(SecondEpoch())
    with guard, pytest.raises(SecondEpochEnded):
        trainer.train()
    assert (trainer.state.global_step, len(rows_read)) == (8, 16)


def test_a_batch_that_was_changed_on_the_device_is_not_mistaken_for_its_original():
    transfer, original = Transfer(), {"input_ids": torch.ones(2, 3), "attention_mask": torch.ones(2, 3)}
    (moved,) = transfer.send([original], torch.device("meta"))
    assert all(transfer.originals(moved)[name] is original[name] for name in original)
    assert transfer.originals(moved | {"input_ids": moved["input_ids"] + 1})["attention_mask"].is_meta
    moved["input_ids"].zero_()
    assert transfer.originals(moved)["input_ids"].is_meta


def test_a_loss_that_was_left_unread_stops_a_save():
    trainer = tiny.trainer()
    trainer.finite_check = check = FiniteCheck()
    check.unread = [
        (6, ["soft", "hard"], torch.tensor([1.0, 1, 1])),
        (7, ["soft", "hard"], torch.tensor([1, 1, 0]) / 0),
    ]
    with pytest.raises(DistillError, match="The loss is inf at step 8"):
        trainer.save_model("student")


@pytest.mark.gpu
@needs_cuda
@pytest.mark.usefixtures("_fresh_accelerator")
@pytest.mark.parametrize("bf16", [False, True])
def test_on_cuda_a_cached_step_never_synchronises_and_equals_a_live_one(bf16):
    class Strict(TrainerCallback):
        def on_epoch_begin(self, args, state, control, **kwargs):
            torch.cuda.set_sync_debug_mode("error" if state.epoch == 1 else "default")

    options = OPTIONS | {"use_cpu": False, "bf16": bf16}
    try:
        cached = tiny.trained(callbacks=[Strict()], **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    rows = cached.teachers.caches[0].resident.rows
    assert [row["logits"].is_cuda for row in rows.values()] == [True] * 16
    assert tiny.distance(cached, tiny.trained(teacher_cache="off", **options)) < (5e-2 if bf16 else 1e-4)


@pytest.mark.parametrize(
    ("student", "given", "expected"),
    [("cuda", None, torch.float32), ("cuda", "bf16", torch.bfloat16), ("cpu", None, torch.bfloat16)],
)
def test_a_teacher_on_the_cpu_does_not_take_the_precision_of_a_gpu(student, given, expected):
    args = SimpleNamespace(bf16=True, device=torch.device(student), teacher_device="cpu", teacher_dtype=given)
    assert computing_dtype(args) == expected

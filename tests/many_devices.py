"""Run by `torchrun`, with the name of one of its functions. Each process saves what it ends with."""

import os
import sys
from pathlib import Path
from unittest import mock

import datasets
import torch
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState

from hf_distill.cli import main
from hf_distill.training import checkpoints
from hf_distill.training.progress import ProgressBar
from hf_distill.workflows.labellers import ClassLabeller
from tests import tiny, writers
from tests.interrupted import die_at

ROWS = 48
# It has a state to resume, and with so large an epsilon it hides no error of scale.
ADAM = {"optim": "adamw_torch", "adam_epsilon": 1.0}


def trainer(kind, batch_size, **options):
    options = {"per_device_train_batch_size": batch_size, "num_train_epochs": 2, "hidden_weight": 0.5} | options
    if kind == "classifier":
        return tiny.trainer(**{"train_dataset": tiny.dataset(ROWS)} | options)
    return writers.trainer("llama", writers.pairs(ROWS), **options)


def stream():
    return {"train_dataset": datasets.Dataset.from_list(writers.pairs(ROWS)).to_iterable_dataset(), "max_steps": 3}


def _rows_of(shards):
    for shard in shards:
        yield from shard


def machines():
    """Each has a working folder, and so a cache, of its own."""
    found = {}
    for kind in ("classifier", "writer"):
        for name, options in (("cached", {}), ("sharded", {"teacher_device": "sharded"})):
            each = trainer(kind, 8, **options)
            rows = tiny.count_rows(each.teacher_model)
            each.train()
            held = sum(getattr(part, "to_local", part.detach)().numel() for part in each.teacher_model.parameters())
            found[kind, name] = {"weights": tiny.weights(each), "rows": sum(rows), "held": held}
    rows = writers.pairs(24)
    shards = datasets.IterableDataset.from_generator(_rows_of, gen_kwargs={"shards": [rows[:16], rows[16:]]})
    (each := trainer("writer", 8, train_dataset=shards, max_steps=1, gradient_accumulation_steps=2)).train()
    found["uneven"] = tiny.weights(each)
    (each := trainer("writer", 8, **stream())).train()
    each.save_model("student")
    torch.save(found | {"stream": tiny.weights(each)}, "found.pt")


def fsdp(*words):
    """Accelerate offers FSDP on accelerators alone, though it works on a CPU, so it is switched on here."""
    start = AcceleratorState.__init__

    def with_fsdp(state, *args, **kwargs):
        start(state, *args, **kwargs)
        state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, plugin

    AcceleratorState.__init__ = with_fsdp
    for kind, stored in (("classifier", "FULL_STATE_DICT"), ("writer", "SHARDED_STATE_DICT")):
        for checkpoint in (None, f"{kind}/checkpoint-4"):
            plugin = FullyShardedDataParallelPlugin(
                fsdp_version=2, auto_wrap_policy="transformer_based_wrap", state_dict_type=stored
            )
            each = trainer(kind, 8, output_dir=kind, save_strategy="steps", save_steps=4, **ADAM)
            each.train(checkpoint)
            assert all(hasattr(part, "to_local") for part in each.model.parameters())
            each.save_model(f"{kind}/{'resumed' if checkpoint else 'student'}")
            torch.distributed.barrier()
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    main(list(words))


def configured():
    """Under whatever the launcher has set up: both kinds with accumulation, and each resumed."""
    size = 8 // int(os.environ["WORLD_SIZE"])
    options = {"use_cpu": False, "gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 4}
    options |= {"ddp_backend": "gloo"} if int(os.environ["WORLD_SIZE"]) > torch.cuda.device_count() else {}
    for kind in ("classifier", "writer"):
        for checkpoint in (None, f"{kind}/checkpoint-4"):
            each = trainer(kind, size, output_dir=kind, **options, **ADAM)
            each.train(checkpoint)
            each.save_model(f"{kind}/{'resumed' if checkpoint else 'student'}")
            torch.distributed.barrier()
    print(each.accelerator.distributed_type.value)


def killed(*words):
    if os.environ["RANK"] == "1":
        die_at(ProgressBar, "on_step_end", lambda _, args, state, *a, **k: state.global_step == 5)
    main([*words, "--output_dir", "killed"])


def resumed(*words):
    for folder, flags in (("killed", []), ("whole", ["--push_to_hub"])):
        main([*words, *flags, "--output_dir", folder])
        torch.distributed.barrier()
    with mock.patch.object(ClassLabeller, "cells", autospec=True, side_effect=ClassLabeller.cells) as cells:
        main(["label", *words[1:5], "--output", "by_two.jsonl"])
    Path(f"labelled_by_{os.environ['RANK']}").write_text(str(sum(len(call.args[2]) for call in cells.mock_calls)))


if __name__ == "__main__":
    checkpoints.STEPS_BETWEEN_CHECKPOINTS = 2
    globals()[sys.argv[1]](*sys.argv[2:])
    torch.distributed.barrier()
    sys.stdout.flush()
    os._exit(0)  # gloo's threads can abort an interpreter that shuts down straight after a collective

"""Where a teacher runs, and in what precision."""

import copy
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from hf_distill.arguments import SHARDED
from hf_distill.depths import layer_stacks
from hf_distill.errors import DistillError, first_line

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16}


def computing_dtype(args: Any) -> torch.dtype:
    """Its own precision, or else the student's mixed one. That of a GPU says nothing of what a CPU is fast in."""
    if not args.teacher_dtype and args.teacher_device == "cpu" != args.device.type:
        return torch.float32
    mixed = "bf16" if args.bf16 else "fp16" if args.fp16 else getattr(args, "mixed_precision", None)
    return PRECISIONS.get(args.teacher_dtype or mixed or "", torch.float32)


def placed(model: Any, args: Any) -> tuple[Any, torch.device]:
    """The teacher as it is to run, and its device. The given model keeps its precision, and stays whole."""
    is_sharded = args.teacher_device == SHARDED and args.world_size > 1
    model = in_precision(model, args.teacher_dtype, always_copied=is_sharded)
    device = args.device if args.teacher_device in (None, SHARDED) else _available(args.teacher_device)
    if is_sharded:
        _shard(model, device, args.world_size)
    if getattr(model, "hf_device_map", None):
        return model, model.device
    return model.to(device), device


def in_precision(model: Any, name: str | None, always_copied: bool = False) -> Any:
    """A copy with weights of that precision, or the model itself if it has them."""
    dtype = PRECISIONS.get(name or "")
    if not (always_copied or (dtype and any(each.dtype != dtype for each in model.parameters()))):
        return model
    # Weight by weight, so that no second copy in full precision ever exists. Buffers, such as RoPE's, need theirs.
    weights = {id(each): nn.Parameter(each.detach().to(dtype or each.dtype), False) for each in model.parameters()}
    return copy.deepcopy(model, weights)


def device_for_scoring(args: Any) -> torch.device:
    """Scoring runs the whole teacher in fp32. One that had to be halved or sharded may fit only the host."""
    if args.teacher_dtype or args.teacher_device == SHARDED:
        return torch.device("cpu")
    return _available(args.teacher_device) if args.teacher_device else torch.device(args.device)


def check_in_memory(teacher: nn.Module) -> None:
    if any(each.is_meta for each in teacher.parameters()):
        raise DistillError(
            "Some of the teacher's weights are offloaded or not loaded. Load it without a device_map, and make room "
            "with teacher_dtype or teacher_device."
        )


def check_movable(teacher: Any) -> None:
    """A report scores the teacher in fp32 and times it on the CPU."""
    places = set((getattr(teacher, "hf_device_map", None) or {}).values())
    if getattr(teacher, "is_quantized", False) or len(places) > 1 or "disk" in places:
        raise DistillError(
            "The teacher is quantized or spread over devices, and the report must run it whole in fp32. Load it "
            "plainly and set teacher_dtype, or teach with it through `DistillationTrainer`."
        )


def _available(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise DistillError(
            f"teacher_device is {name!r}: {first_line(error)} Use a device such as 'cpu' or 'cuda:1', or {SHARDED!r}."
        ) from error


def _shard(model: nn.Module, device: torch.device, processes: int) -> None:
    """Its layers alone. The embeddings and the head stay whole, since a language model's head runs apart."""
    if not (layers := [layer for stack in layer_stacks(model).values() for layer in stack]):
        raise DistillError(f"A {type(model).__name__} has no stack of layers to shard. Drop teacher_device.")
    mesh = init_device_mesh(device.type, (processes,))
    for layer in layers:
        fully_shard(layer, mesh=mesh, reshard_after_forward=True)

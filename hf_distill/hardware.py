"""Getting the most from the machine at hand."""

import ctypes
import gc
import os
import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import joblib
import psutil
import torch

from hf_distill.calling import without_cudnn_attention
from hf_distill.compat import GROUP_BY_LENGTH

PRECISION_VARIABLE = "ACCELERATE_MIXED_PRECISION"
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
MALLOC_DEFAULTS = {M_TRIM_THRESHOLD: 128 * 1024, M_MMAP_MAX: 65536}
MALLOC_KEEPING = {M_TRIM_THRESHOLD: 2**31 - 1, M_MMAP_MAX: 0}


def cpu_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def best_device() -> torch.device:
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def usable_cores() -> int:
    """Physical cores, within any affinity mask or container quota."""
    return int(joblib.cpu_count(only_physical_cores=True))


def training_threads() -> int:
    """This process's share of the cores. Launchers set OMP_NUM_THREADS to 1, so only a larger value is the user's."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked) > 1:
        return int(asked)
    share, spare = divmod(usable_cores(), int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    return max(1, share + (int(os.environ.get("LOCAL_RANK", "0")) < spare))


def fast_arguments(use_cpu: bool = False) -> dict[str, Any]:
    """The training arguments that speed this machine up. Emulated bf16 is slower than fp32, so it is not chosen."""
    use_cpu = use_cpu or not torch.accelerator.is_available()
    if use_cpu:
        features = torch.cpu.get_capabilities()
        has_bf16 = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
    else:
        has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    launched = os.environ.get(PRECISION_VARIABLE, "no")
    return {
        "use_cpu": use_cpu,  # without it, processes on a CPU do not join, and each trains alone
        "optim": "adamw_torch_fused",
        "logging_nan_inf_filter": False,  # it waits for the device at each step, and the trainer has its own check
        "bf16": launched == "bf16" or (launched == "no" and has_bf16),
        "fp16": launched == "fp16",
        **GROUP_BY_LENGTH,
    }


@contextmanager
def tuned_process() -> Iterator[None]:
    """Keep freed memory for reuse, and afterwards undo what a run changes in the process.

    By default glibc hands each large tensor back to the system, so every step pays for its page faults again.
    """
    with ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        if PRECISION_VARIABLE in os.environ:  # transformers 4 writes the run's precision there
            restore.callback(os.environ.update, {PRECISION_VARIABLE: os.environ[PRECISION_VARIABLE]})
        else:
            restore.callback(os.environ.pop, PRECISION_VARIABLE, None)
        restore.enter_context(without_cudnn_attention())
        if platform.libc_ver()[0] == "glibc":
            restore.callback(_configure_malloc, MALLOC_DEFAULTS)
            _configure_malloc(MALLOC_KEEPING)
        yield


@contextmanager
def added_memory() -> Iterator[Callable[[], int]]:
    """Gives a function that tells how far the block raised the process's resident memory at its peak, in bytes."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        _configure_malloc({})  # memory that is free but kept would hide what the block needs
    process, stop = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not stop.wait(0.002):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield lambda: max(samples) - samples[0]
    finally:
        samples.append(process.memory_info().rss)
        stop.set()
        watcher.join()


def _configure_malloc(options: dict[int, int]) -> None:
    libc = ctypes.CDLL(None)
    for parameter, value in options.items():
        libc.mallopt(parameter, value)
    libc.malloc_trim(0)

"""Running on an ONNX Runtime provider, and being sure that it is the one doing the work."""

import json
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime

from hf_distill.errors import DistillError, first_line, listed
from hf_distill.serving.manifest import WEIGHTS_SUFFIX

CPU = "CPUExecutionProvider"
ERRORS_ONLY = 3
HEAVY_OPERATORS = ("MatMul", "Gemm", "Attention")
FP32_ADVICE = "The int8 file is for the CPU provider; give any other the fp32 one."


def installed_provider(name: str) -> str:
    """The full name of a provider that is given as, say, cuda or CUDAExecutionProvider."""
    installed = onnxruntime.get_available_providers()
    for provider in installed:
        if name.casefold() in (provider.casefold(), provider.removesuffix("ExecutionProvider").casefold()):
            return str(provider)
    raise DistillError(
        f"This ONNX Runtime has no provider {name!r}, only {listed(installed)}. "
        "Install a build that has it, such as onnxruntime-gpu or onnxruntime-openvino."
    )


def open_session(path: Path, provider: str, threads: int | None, profile: Path | None = None) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = ERRORS_ONLY
    if profile is not None:
        options.enable_profiling, options.profile_file_prefix = True, str(profile)
    # TensorRT leaves what it cannot run to CUDA. OpenVINO has a thread pool of its own.
    providers: list[Any] = [provider, "CUDAExecutionProvider"] if provider.startswith("Tensorrt") else [provider]
    if provider.startswith("OpenVINO") and threads:
        providers = [(provider, {"num_of_threads": str(threads)})]
    # The Hub's cache links a graph and its weights to two folders, and ONNX Runtime follows no link out of the first.
    if (weights := path.with_name(path.name + WEIGHTS_SUFFIX)).is_symlink():
        mapped = np.memmap(weights, mode="r")
        options.add_external_initializers_from_files_in_memory([weights.name], [mapped], [len(mapped)])
    try:
        return onnxruntime.InferenceSession(path, options, providers=providers, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors share no other base class
        advice = "Export the model again." if provider == CPU else FP32_ADVICE
        raise DistillError(f"{provider} cannot load {path}: {first_line(error)} {advice}") from error


def check_no_fallback(path: Path, provider: str, run: Callable[[Any], None]) -> None:
    """ONNX Runtime gives the CPU whatever a provider cannot run, silently. A profile of one run shows who did what."""
    with TemporaryDirectory() as folder:
        session = open_session(path, provider, None, Path(folder, "profile"))
        run(session)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    nodes = [event["args"] for event in events if "provider" in event.get("args", {})]
    on_cpu = {n["op_name"] for n in nodes if n["provider"] == CPU and any(op in n["op_name"] for op in HEAVY_OPERATORS)}
    if on_cpu or not any(node["provider"] == provider for node in nodes):
        raise DistillError(
            f"{provider} falls back to the CPU for {path.name} ({listed(sorted(on_cpu)) or 'all of it'}). "
            f"Check its drivers and libraries. {FP32_ADVICE}"
        )

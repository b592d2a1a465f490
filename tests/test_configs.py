"""The shipped configs, launched. All but DeepSpeed's need a GPU."""

import json
import socket
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from safetensors.torch import load_file

from tests import many_devices, tiny, writers

DISTRIBUTED_TYPES = {"multi_gpu": "MULTI_GPU", "multi_machine": "MULTI_GPU", "fsdp2": "FSDP", "deepspeed": "DEEPSPEED"}
# Not among the test packages: once it is installed, Accelerate imports it in every process.
NEEDS_DEEPSPEED = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
set_ups = pytest.mark.parametrize(
    ("config", "on_cpus"),
    [
        pytest.param("multi_gpu", False, marks=tiny.NEEDS_A_GPU),
        pytest.param("fsdp2", False, marks=tiny.NEEDS_A_GPU),
        pytest.param("deepspeed", False, marks=[*tiny.NEEDS_A_GPU, NEEDS_DEEPSPEED]),
        pytest.param("deepspeed", True, marks=NEEDS_DEEPSPEED),
    ],
)


def launch(config, on_cpus, *words):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--config_file", tiny.ROOT / "configs" / f"{config}.yaml", "--main_process_port", port]
    options += ["--num_processes", 2 if on_cpus else min(2, torch.cuda.device_count())]
    return tiny.python("-m", "accelerate.commands.launch", *options, *words, env=tiny.NO_GPU if on_cpus else {}).stdout


@pytest.mark.parametrize("path", sorted((tiny.ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_accelerate_reads_each_config(path):
    assert load_config_from_file(str(path)).distributed_type == DISTRIBUTED_TYPES[path.stem]


@set_ups
def test_a_config_trains_resumes_and_saves_the_student_of_a_plain_process(config, on_cpus):
    printed = launch(config, on_cpus, "--mixed_precision", "no", "-m", "tests.many_devices", "configured")
    assert DISTRIBUTED_TYPES[config] in printed
    for kind in ("classifier", "writer"):
        (alone := many_devices.trainer(kind, 16, **many_devices.ADAM)).train()
        alone.save_model("alone")
        expected = load_file("alone/model.safetensors")
        for name in ("student", "resumed"):
            torch.testing.assert_close(load_file(f"{kind}/{name}/model.safetensors"), expected, atol=2e-4, rtol=0)


@set_ups
@pytest.mark.parametrize("kind", ["classifier", "writer"])
def test_a_whole_run_under_a_config(config, on_cpus, kind, trained_teacher):
    if kind == "classifier":
        given = ["--teacher", trained_teacher, "--data", tiny.write_csv("reviews.csv", tiny.reviews(200))]
    else:
        Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in writers.pairs(60)))
        given = ["--teacher", writers.save(writers.teacher(), "teacher"), "--data", "pairs.jsonl"]
        given += ["--on_policy", 0.5, "--max_length", 16]
    words = ["-m", "hf_distill", "run", *given, "--student_layers", 1, "--num_train_epochs", 2, "--output_dir", "run"]
    if on_cpus:  # Accelerate leaves DeepSpeed out under use_cpu, and transformers refuses a CPU's bf16 without it
        words = ["--mixed_precision", "no", *words, "--use_cpu", "false", "--bf16", "false", "--ddp_backend", "gloo"]
    assert "int8 student" in launch(config, on_cpus, *words)

"""What only a GPU can show: its update beside the CPU's, a teacher elsewhere, and the shipped configs launched."""

import json
import socket
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import every_task, many_devices, tiny, writers

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
TWO_EPOCHS = {"hidden_weight": 0.5, "num_train_epochs": 2, "learning_rate": 0.01}
DISTRIBUTED_TYPES = {"multi_gpu": "MULTI_GPU", "fsdp2": "FSDP", "deepspeed": "DEEPSPEED"}


def launch(config, processes, *words):
    if config == "deepspeed" and not find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = ["--config_file", tiny.ROOT / "configs" / f"{config}.yaml", "--main_process_port", port]
    return tiny.python("-m", "accelerate.commands.launch", *options, "--num_processes", processes, *words).stdout


@pytest.mark.parametrize("task", every_task.NAMES)
def test_a_gpu_makes_the_update_of_the_cpu(task):
    on_cpu, on_gpu = (every_task.trained(task, use_cpu=cpu, **TWO_EPOCHS) for cpu in (True, False))
    assert next(on_gpu.model.parameters()).is_cuda
    assert tiny.distance(on_cpu, on_gpu) < 1e-3


@pytest.mark.parametrize("task", every_task.NAMES)
def test_a_teacher_on_the_cpu_teaches_as_one_beside_the_student(task):
    beside, apart = (every_task.trained(task, use_cpu=False, teacher_device=at, **TWO_EPOCHS) for at in (None, "cpu"))
    assert (beside.teacher_model.device.type, apart.teacher_model.device.type) == ("cuda", "cpu")
    assert tiny.distance(beside, apart) < 1e-3


@pytest.mark.parametrize(("config", "processes"), [*((config, 1) for config in DISTRIBUTED_TYPES), ("multi_gpu", 2)])
def test_a_config_trains_resumes_and_saves_the_student_of_a_plain_process(config, processes):
    printed = launch(config, processes, "--mixed_precision", "no", "-m", "tests.many_devices", "on_gpus")
    assert DISTRIBUTED_TYPES[config] in printed
    for kind in ("classifier", "writer"):
        (alone := many_devices.trainer(kind, 16, **many_devices.ADAM)).train()
        alone.save_model("alone")
        expected = load_file("alone/model.safetensors")
        for name in ("student", "resumed"):
            torch.testing.assert_close(load_file(f"{kind}/{name}/model.safetensors"), expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("config", DISTRIBUTED_TYPES)
@pytest.mark.parametrize("kind", ["classifier", "writer"])
def test_a_whole_run_under_a_config(config, kind, trained_teacher):
    if kind == "classifier":
        given = ["--teacher", trained_teacher, "--data", tiny.write_csv("reviews.csv", tiny.reviews(200))]
    else:
        Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in writers.pairs(60)))
        given = ["--teacher", writers.save(writers.teacher(), "teacher"), "--data", "pairs.jsonl"]
        given += ["--on_policy", 0.5, "--max_length", 16]
    given += ["--student_layers", 1, "--num_train_epochs", 2, "--output_dir", "run"]
    assert "int8 student" in launch(config, 1, "-m", "hf_distill", "run", *given)
    assert {each.dtype for each in load_file("run/student/model.safetensors").values()} == {torch.float32}

"""Several machines, sharding and a lost process, as far as CPUs can show them."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainingArguments

from hf_distill import DistillError
from hf_distill.cli import main
from tests import many_devices, tiny, writers

KINDS = ("classifier", "writer")


def alone(kind, **options):
    trainer = many_devices.trainer(kind, 16, **options)
    trainer.train()
    return trainer


def test_two_launchers_are_two_machines_without_a_shared_disk():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def launch(rank):
        Path(str(rank)).mkdir()
        where = ["--nnodes=2", f"--node_rank={rank}", "--master_addr=127.0.0.1", f"--master_port={port}"]
        words = ["-m", "torch.distributed.run", *where, "-m", "tests.many_devices", "machines"]
        tiny.python(*words, cwd=str(rank), env=tiny.NO_GPU)
        return torch.load(f"{rank}/found.pt")

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(launch, (0, 1))
    for kind in KINDS:
        expected = tiny.weights(alone(kind))
        for name in ("cached", "sharded"):
            assert torch.equal(first[kind, name]["weights"], second[kind, name]["weights"])
            assert (first[kind, name]["weights"] - expected).abs().max() < 2e-5, (kind, name)
        # A row of the first step may be run by both, before they have shared anything.
        assert first[kind, "cached"]["rows"] + second[kind, "cached"]["rows"] <= many_devices.ROWS + 16
        assert first[kind, "sharded"]["held"] < 0.9 * first[kind, "cached"]["held"]
    assert (first["stream"] - tiny.weights(alone("writer", **many_devices.stream()))).abs().max() < 2e-5
    whole = writers.trained("llama", writers.pairs(24), per_device_train_batch_size=24, hidden_weight=0.5)
    assert (first["uneven"] - tiny.weights(whole)).abs().max() < 2e-5
    assert [Path(rank, "student").exists() for rank in "01"] == [True, False]


def test_fsdp_trains_resumes_and_saves_the_student_of_one_process():
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in writers.pairs(60)))
    words = ["run", "--teacher", writers.save(writers.teacher(), "teacher"), "--data", "pairs.jsonl"]
    words += ["--student_layers", 1, "--num_train_epochs", 2, "--on_policy", 0.5, "--max_length", 16, "--no_baseline"]
    assert "int8 student" in tiny.torchrun("-m", "tests.many_devices", "fsdp", *words, "--output_dir", "run").stdout
    for kind in KINDS:
        alone(kind, **many_devices.ADAM).save_model("alone")
        expected = load_file("alone/model.safetensors")
        for name in ("student", "resumed"):
            torch.testing.assert_close(load_file(f"{kind}/{name}/model.safetensors"), expected, atol=2e-5, rtol=0)


def test_a_run_goes_on_after_a_process_is_killed_and_two_push_and_label_as_one(trained_teacher, hub):
    given = ["--teacher", str(trained_teacher), "--data", str(tiny.write_csv("reviews.csv", tiny.reviews(100)))]
    words = ["run", *given, "--student_layers", 1, "--num_train_epochs", 3, "--no_baseline"]
    words += ["--per_device_train_batch_size", 8]
    assert tiny.torchrun("-m", "tests.many_devices", "killed", *words, check=False).returncode
    assert list(Path("killed").glob("*/checkpoint-4"))
    assert "Going on with the unfinished run" in tiny.torchrun("-m", "tests.many_devices", "resumed", *words).stdout
    resumed, whole = (load_file(f"{name}/student/model.safetensors") for name in ("killed", "whole"))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    (upload,) = hub.repositories["tester/whole"].uploads
    assert {"model.safetensors", "onnx/model_quantized.onnx"} <= upload

    assert [Path(f"labelled_by_{rank}").read_text() for rank in "01"] == ["50", "50"]
    main(["label", *given, "--output", "by_one.jsonl"])
    one, two = (list(map(json.loads, Path(f"by_{n}.jsonl").read_text().splitlines())) for n in ("one", "two"))
    for expected, row in zip(one, two, strict=True):
        assert row["text"] == expected["text"]
        assert row["soft_labels"]["probabilities"] == pytest.approx(expected["soft_labels"]["probabilities"], abs=0.02)


@pytest.mark.parametrize("kind", KINDS)
def test_a_teacher_in_lower_precision_teaches_alike_and_the_given_one_keeps_its_own(kind):
    plain = many_devices.trainer(kind, 16)
    halved = many_devices.trainer(
        kind, 16, teacher_model=plain.teacher_model, teacher_dtype="bf16", teacher_device="cpu"
    )
    assert (plain.teacher_model.dtype, halved.teacher_model.dtype) == (torch.float32, torch.bfloat16)
    assert tiny.loss(halved) == pytest.approx(tiny.loss(plain), rel=0.03)


def test_without_a_launcher_one_gpu_of_several_gets_the_batch(monkeypatch, capsys):
    monkeypatch.setattr(TrainingArguments, "n_gpu", property(lambda _: 3))
    args = tiny.arguments(per_device_train_batch_size=4)
    assert (args.n_gpu, args.train_batch_size) == (1, 4)
    assert "one of 3 GPUs" in capsys.readouterr().out


def test_zero_stage_3_is_refused(monkeypatch):
    set_up = TrainingArguments.__post_init__

    def with_stage_3(args):
        set_up(args)
        args.deepspeed_plugin = SimpleNamespace(zero_stage=3)

    monkeypatch.setattr(TrainingArguments, "__post_init__", with_stage_3)
    with pytest.raises(DistillError, match="Use stage 2"):
        tiny.arguments()


def test_a_device_that_is_not_there_is_named():
    with pytest.raises(DistillError, match="teacher_device is 'cuda:99'"):
        tiny.trainer(teacher_device="cuda:99")


def test_loading_that_would_leave_teachers_empty_is_refused(monkeypatch):
    for name in ("ACCELERATE_USE_FSDP", "FSDP_CPU_RAM_EFFICIENT_LOADING"):
        monkeypatch.setenv(name, "true")
    with pytest.raises(DistillError, match="only the first process would load the teacher"):
        tiny.arguments()

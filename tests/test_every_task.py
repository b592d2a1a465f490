"""What must hold for every task: the trainer's invariances, and the whole path from a file to a served student."""

import json
import multiprocessing
from pathlib import Path

import datasets
import pytest
import yaml
from safetensors.torch import load_file

from hf_distill import DistillError, Predictor, distill, export_onnx
from hf_distill.cli import main
from hf_distill.serving.manifest import INT8_FILE, read_manifest
from hf_distill.tasks import TASKS
from hf_distill.workflows import candidates
from hf_distill.workflows.loading import load
from hf_distill.workflows.preparation import prepared
from hf_distill.workflows.starts import Shape
from tests import every_task, tiny

every = pytest.mark.parametrize("task", every_task.NAMES)
others = pytest.mark.parametrize("task", every_task.NAMES[1:])
TWO_EPOCHS = {"hidden_weight": 0.5, "num_train_epochs": 2, "learning_rate": 0.01}


def test_the_cases_cover_every_task():
    assert sorted(every_task.NAMES) == sorted(TASKS)


@every
def test_accumulation_does_not_change_the_update(task):
    whole, split = (
        every_task.trained(
            task, 22, per_device_train_batch_size=size, gradient_accumulation_steps=16 // size, **TWO_EPOCHS
        )
        for size in (16, 4)
    )
    assert whole.task.name == task
    assert tiny.distance(whole, split) < 2e-6
    for name in ("soft_loss", "hard_loss", "hidden_loss"):
        assert tiny.logged(split, name) == pytest.approx(tiny.logged(whole, name), rel=1e-3)
        assert max(tiny.logged(whole, name)) > 0


@every
def test_a_loaders_worker_does_not_change_the_update(task):
    """A worker is not forked from the trainer, so it gets the rows and the collator by pickle."""
    multiprocessing.set_forkserver_preload(["tests.every_task"])
    alone, helped = (every_task.trained(task, dataloader_num_workers=count, **TWO_EPOCHS) for count in (0, 1))
    assert tiny.distance(alone, helped) < 2e-6


@every
def test_the_cache_equals_the_live_teacher_and_spares_it(task):
    options = {"per_device_train_batch_size": 8, "losses": every_task.hooked_loss(task), **TWO_EPOCHS}
    live, cold = (every_task.trained(task, teacher_cache=cache, **options) for cache in ("off", "on"))
    warm, calls = every_task.trainer(task, teacher_cache="on", **options), []
    warm.teacher_model.register_forward_pre_hook(lambda *_: calls.append(1))
    warm.train()
    assert max(tiny.distance(live, cold), tiny.distance(live, warm)) < 2e-6
    assert calls == []


@every
def test_a_resumed_run_ends_as_one_that_was_never_stopped(task):
    options = {"per_device_train_batch_size": 4, "save_strategy": "steps", "save_steps": 5, "balance_losses": True}
    options |= {"schedule": "temperature=6:2", **TWO_EPOCHS}
    whole, resumed = every_task.trained(task, **options), every_task.trainer(task, **options)
    resumed.train("out/checkpoint-5")
    assert tiny.distance(whole, resumed) < 2e-6


@others
def test_from_a_file_to_a_served_student(task, hub, capsys):
    data = every_task.write(task)
    options = {"max_steps": 3, "threads": 1, "push_to_hub": True, "hub_model_id": "small"}

    result = distill(every_task.saved_teacher(task), None, data, "run", student_layers=2, **options)

    assert f"The task is {task}" in capsys.readouterr().out
    assert yaml.safe_load(Path("run/config.yaml").read_text())["task"] == task
    metric = TASKS[task].main_metric
    assert list(result.metrics) == ["teacher", "baseline", "student", "int8"]
    assert result.metrics["teacher"]["agreement"] == pytest.approx(1)
    report = json.loads(result.report_path.read_text())
    assert (report["task"], report["measure"]) == (task, metric)
    assert read_manifest(result.student_dir)["validation"][metric] is not None
    assert ("null_margin" in read_manifest(result.student_dir)["serving"]) == (task == "question-answering")
    card = Path("run/student/README.md").read_text()
    assert f"pipeline_tag: {TASKS[task].pipeline_tag}" in card
    assert not any(row["text"][0] in card for row in report["mistakes"] if len(row["text"][0]) > 20)

    # What was pushed serves by itself, and the card's own example is an input for it.
    Path("photo.jpg").write_bytes(every_task.png(every_task.picture("bad", 0)))
    (example,) = [line for line in card.splitlines() if line.startswith("Predictor.")]
    assert len(eval(example, {"Predictor": Predictor})) == 1

    if task == "masked-lm":
        data.write_text(data.read_text().replace('"}', ' [MASK]"}'))
    columns = ["--text_column", "sentence1"] if task == "embeddings" else []
    main(["predict", "run/student", "--data", str(data), "--output", "answers.jsonl", *columns])
    answers = [json.loads(line) for line in Path("answers.jsonl").read_text().splitlines()]
    assert len(answers) == 80
    assert all(len(row) > len(every_task.rows(task, 3)[0]) for row in answers)
    main(["bench", "run/student", "--calls", "2", "--batch_sizes", "2", "--files", "int8"])
    assert "int8" in capsys.readouterr().out


@every
def test_adapters_are_merged_into_a_student_that_serves_or_are_refused_at_the_start(task):
    pytest.importorskip("peft")
    teacher, student = every_task.saved_teacher(task), every_task.model(task, width=8, seed=3)
    if task == "image-classification":
        with pytest.raises(DistillError, match="Drop lora_rank"):
            distill(teacher, every_task.resnet(), every_task.write(task), "run", lora_rank=2)
        return
    start = tiny.save(student, "start", every_task.processor(task))
    options = {"task": task, "lora_rank": 2, "max_steps": 2, "learning_rate": 0.01, "baseline": False, "threads": 1}
    result = distill(teacher, start, every_task.write(task), "run", **options)
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in (start, result.student_dir))
    assert before.keys() == after.keys()
    assert 0 < sum(not before[name].equal(after[name]) for name in before) < len(before)


@pytest.mark.parametrize("task", ["masked-lm", "embeddings"])
def test_test_texts_that_are_training_texts_are_counted_as_they_were_read(task):
    texts = list(dict.fromkeys(text for text, _ in tiny.reviews(80)))
    data = {"train": texts[:40], "validation": texts[40:50], "test": texts[30:40] + texts[50:60]}
    data = {name: datasets.Dataset.from_dict({"text": each}) for name, each in data.items()}
    options = {"task": task, "student_layers": 1, "max_steps": 1, "baseline": False, "threads": 1}
    report = json.loads(distill(every_task.saved_teacher(task), None, data, "run", **options).report_path.read_text())
    assert report["training_rows"]["in_test"] == report["test_rows"] / 2 > 0
    assert task != "embeddings" or "in Spearman against it on the test rows" in report["verdict"]


def test_a_budget_counts_a_masked_models_tied_table_twice():
    task, network = TASKS["masked-lm"], every_task.model("masked-lm", width=128, vocab_size=8000)
    folder = tiny.save(network, "model", every_task.processor("masked-lm"))
    expected = candidates._measures(load(folder, task, "teacher"), Shape(2), None).megabytes
    assert expected == pytest.approx((export_onnx(folder) / INT8_FILE).stat().st_size / 1e6, rel=0.1)


def stretched(factor, folder):
    network = every_task.teacher("regression")
    network.classifier.weight.data *= factor
    network.classifier.bias.data += factor
    return tiny.save(network, folder)


def test_regression_teachers_on_two_scales_are_refused():
    options = {"data": every_task.write("regression"), "output_dir": "run", "student_layers": 1, "task": "regression"}
    with prepared(options | {"teacher": [stretched(1, "first"), stretched(1.01, "alike")]}) as (_, job):
        assert len(job.other_teachers) == 1
    with pytest.raises(DistillError, match="scores of teacher 2 run from"):
        distill(["first", stretched(9, "other")], **options)


def test_labels_that_only_the_test_rows_have_are_put_on_the_teachers_scale(capsys):
    rows = [{"text": text, "score": 100.5 + number} for number, (text, _) in enumerate(tiny.reviews(60))]
    data = {"train": datasets.Dataset.from_list(rows[:40]).remove_columns("score")}
    data["test"] = datasets.Dataset.from_list(rows[40:])
    options = {"teacher": stretched(1, "first"), "data": data, "output_dir": "run", "student_layers": 1}
    with prepared(options | {"task": "regression"}) as (_, job):
        assert max(job.splits.test.gold()) < 20
    assert "another scale" in capsys.readouterr().out

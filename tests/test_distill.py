import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

from hf_distill import DistillationTrainer, DistillError, Predictor, distill, hardware
from hf_distill.cli import main
from hf_distill.workflows import defaults, stages
from hf_distill.workflows.preparation import prepared
from hf_distill.workflows.starts import build_student
from tests import every_task, tiny

ROWS = tiny.reviews(400, seed=11)
QUICK = {"student_layers": 2, "output_dir": "run", "threads": 1, "learning_rate": 3e-3, "num_train_epochs": 3}

METRIC = """
import datasets
import evaluate

class Mistakes(evaluate.Metric):
    def _info(self):
        features = datasets.Features({"predictions": datasets.Value("int32"), "references": datasets.Value("int32")})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        return {"mistakes": sum(p != r for p, r in zip(predictions, references))}
"""


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr(DistillationTrainer, "train", lambda *_: pytest.fail("The run should have stopped earlier."))


def test_the_command_fine_tunes_distils_exports_measures_and_replays(capsys):
    tiny.save(tiny.model(layers=2, width=32, spread=0.05, classes=2).base_model, "base")
    tiny.write_csv("reviews.csv", ROWS)
    Path("mistakes.py").write_text(METRIC)
    flags = ["--teacher", "base", "--data", "reviews.csv", "--student_layers", "1", "--output_dir", "run"]
    flags += ["--teacher_learning_rate", "3e-3", "--teacher_epochs", "15", "--learning_rate", "3e-3", "--threads", "1"]

    peft_notice = "ignore:Support for Transformers"  # on transformers 4, whose Trainer imports PEFT if it is there
    result = tiny.python("-W", peft_notice, "-m", "hf_distill", "run", *flags, "--metric", "mistakes.py")

    assert sorted(os.listdir("run")) == [
        ".work",
        "baseline",
        "config.yaml",
        "report.html",
        "report.json",
        "student",
        "teacher",
        "teacher_cache",
    ]
    bars = (
        "Running the teacher",
        "Fine-tuning the teacher:",
        "Distilling:",
        "Training the baseline:",
        "Scoring the ",
        "Timing:",
        "Testing robustness:",
    )
    assert [line for line in result.stderr.splitlines() if line and not line.startswith(bars)] == []
    assert "left" in result.stderr
    assert "upper bound" not in result.stdout
    report = json.loads(Path("run/report.json").read_text())
    for model in report["models"]:
        (line,) = [line for line in result.stdout.splitlines() if line.startswith(model["name"])]
        assert f"{100 * model['metrics']['accuracy']:.2f}" in line
        assert model["metrics"]["accuracy"] > 0.9 or model["key"] == "baseline"
        assert model["metrics"]["mistakes"] == round((1 - model["metrics"]["accuracy"]) * report["test_rows"])
    assert report["models"][-1]["size_mb"] == Path("run/student/onnx/model_quantized.onnx").stat().st_size / 1e6
    assert [answer["label"] for answer in Predictor.from_pretrained("run/student")(["a great film", "dull"])] == [
        "good",
        "bad",
    ]

    teacher, student = (load_file(f"run/{model}/model.safetensors") for model in ("teacher", "student"))
    unchanged = [name for name in student if torch.equal(student[name], teacher[name])]
    assert unchanged == [name for name in student if name.startswith("bert.embeddings.")]

    before = files("run")
    with pytest.raises(SystemExit, match="already holds 'student'"):
        main(["run", "--config", "run/config.yaml"])
    assert files("run") == before

    main(["run", "--config", "run/config.yaml", "--overwrite"])
    assert f"Reusing {Path('run/teacher').absolute()}" in capsys.readouterr().out
    assert Path("run/student/model.safetensors").read_bytes() == before[Path("run/student/model.safetensors")]


@pytest.mark.parametrize(
    ("options", "layer_map", "weight", "frozen"),
    [
        ({}, [(1, 2)], 100, 5),
        ({"student_layers": 1}, "uniform", 8, 5),
        ({"layer_map": "last"}, "last", 8, 5),
        ({"hidden_weight": 3}, "uniform", 3, 5),
        ({"gradient_checkpointing": True}, [(1, 2)], 100, 1),
    ],
)
def test_the_defaults_of_a_cut_student(options, layer_map, weight, frozen, monkeypatch):
    def stop(trainer, *_):
        raise StopIteration(trainer)

    monkeypatch.setattr(DistillationTrainer, "train", stop)
    teacher = tiny.model(layers=4)  # its layer norms are untrained, so the mean square of its states is 1
    with pytest.raises(StopIteration) as stopped:
        distill(
            teacher, None, tiny.write_csv("a.csv", ROWS[:40]), teacher_tokenizer=tiny.tokenizer(), **QUICK | options
        )
    trainer = stopped.value.value
    assert (trainer.args.layer_map, trainer.args.hidden_weight) == (layer_map, weight)
    assert sum(not each.requires_grad for each in trainer.model.parameters()) == frozen


def test_loaded_models_and_a_data_frame_with_a_teacher_that_may_know_the_test_rows(trained_teacher, capsys):
    teacher = AutoModelForSequenceClassification.from_pretrained(trained_teacher)
    student = tiny.model("distilbert", layers=1, width=24, classes=tiny.CLASSES[::-1], spread=0.02)
    before, threads = student.classifier.weight.clone(), torch.get_num_threads()
    frame = pd.DataFrame([(text, label.upper() if row % 3 else None) for row, (text, label) in enumerate(ROWS)])

    result = distill(teacher, student, frame, "run", threads=2, learning_rate=1e-2, num_train_epochs=12)

    assert result.teacher_dir is None
    assert min(result.metrics[model]["accuracy"] for model in ("teacher", "student", "int8")) > 0.9
    assert Predictor.from_pretrained(result.student_dir).labels == tiny.CLASSES[::-1]
    for text in (capsys.readouterr().out, (result.student_dir / "README.md").read_text()):
        assert "upper bound" in text
        assert "test.csv" in text
    assert torch.equal(student.classifier.weight, before)
    assert all(parameter.requires_grad for parameter in teacher.parameters())
    assert torch.get_num_threads() == threads


def test_pairs_without_labels_get_agreement_and_no_accuracy(trained_teacher):
    pairs = [(text, "the film") for text, _ in ROWS]
    for name, rows in (("train", pairs[:300]), ("test", pairs[300:])):
        tiny.write_csv(f"data/{name}.tsv", rows, header=("sentence1", "sentence2"), delimiter="\t")
    result = distill(trained_teacher, data="data", **QUICK)
    assert result.metrics.keys() == {"teacher", "student", "int8"}
    for name in ("report.json", "report.html", "student/README.md"):
        assert "accuracy" not in Path("run", name).read_text().lower().replace('"teacher_accuracy": null', "")
    assert result.metrics["int8"]["agreement"] > 0.8
    with pytest.raises(DistillError, match="trained on pairs"):
        Predictor.from_pretrained(result.student_dir)(["one text"])


def test_placeholder_classes_are_printed_and_checked(trained_teacher, capsys):
    teacher = AutoModelForSequenceClassification.from_pretrained(trained_teacher)
    teacher.config.id2label = {index: f"LABEL_{index}" for index in range(3)}
    renamed = {"bad": "poor", "fine": "middling", "good": "strong"}
    data = tiny.write_csv("reviews.csv", [(text, renamed[label]) for text, label in ROWS])
    with pytest.raises(DistillError, match=r"if its outputs mean 'poor', 'middling', 'strong'.*--class_names"):
        distill(teacher, data=data, **QUICK)
    result = distill(teacher, data=data, class_names=list(renamed.values()), **QUICK)
    assert "by position: poor = LABEL_0, middling = LABEL_1, strong = LABEL_2" in capsys.readouterr().out
    assert Predictor.from_pretrained(result.student_dir)("a great film")[0]["label"] == "strong"


def test_two_processes_make_one_run():
    tiny.save(tiny.model(spread=0.02).base_model, "base")
    flags = ["--teacher", "base", "--data", tiny.write_csv("reviews.csv", ROWS[:100]), "--student_layers", "1"]
    output = tiny.torchrun("-m", "hf_distill", "run", *flags, "--output_dir", "run").stdout
    assert output.count("\nint8 student") == 1
    assert json.loads(Path("run/student/distillation.json").read_text())["settings"]["processes"] == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label_column": "stars"}, "no column 'stars'"),
        ({"data": pd.DataFrame({"text": ["a", "b"], "label": ["good", "splendid"]})}, "'splendid', which the teacher"),
        ({"layer_map": "1:9"}, "teacher has no layer 9"),
        ({"student_layers": 9}, "Cannot cut 9 layers"),
        ({"student_layers": None}, "No student was given"),
        ({"student": "tester/absent"}, "Cannot load 'tester/absent'"),
        ({"class_names": ["a", "b", "c"]}, "names its classes already"),
        ({"resume_from_checkpoint": "true"}, "give the same command"),
        ({"metric_for_best_model": "f1"}, "Use one of 'loss', 'accuracy', 'macro_f1'"),
        ({"metric": SimpleNamespace(name="f1", compute=lambda **_: 1 / 0)}, "'f1' cannot score 3 classes"),
        ({"per_device_train_batch_size": 0}, "Use a number above 0"),
        ({"class_weights": [1, 2], "baseline": False}, "class_weights has 2 entries"),
        ({"label_column": "none", "max_drop": 1}, "test rows have no labels"),
        ({"ood_data": "absent.txt"}, "no file 'absent.txt'"),
        ({"temprature": 2}, "Did you mean 'temperature'"),
        ({"lr_scheduler_type": "wavy"}, "transformers refuses"),
        ({"output_dir": "reviews.csv/run"}, "Cannot make the folder"),
    ],
)
@pytest.mark.usefixtures("no_training")
def test_bad_input_stops_the_run_before_any_training(trained_teacher, options, message):
    with pytest.raises(DistillError, match=message):
        distill(**{"teacher": trained_teacher, "data": tiny.write_csv("reviews.csv", ROWS), **QUICK, **options})


@pytest.mark.usefixtures("no_training")
def test_a_teacher_folder_that_we_did_not_make_is_not_replaced(trained_teacher):
    shutil.copytree(trained_teacher, "run/teacher")
    with pytest.raises(DistillError, match="already holds 'teacher'"):
        distill(tiny.save(tiny.model().base_model, "base"), data=tiny.write_csv("reviews.csv", ROWS), **QUICK)


@pytest.mark.parametrize(
    ("environment", "threads"),
    [
        ({"OMP_NUM_THREADS": "1"}, 7),
        ({"OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "0"}, 4),
        ({"OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "1"}, 3),
        ({"OMP_NUM_THREADS": "1", "LOCAL_WORLD_SIZE": "8", "LOCAL_RANK": "7"}, 1),
        ({"OMP_NUM_THREADS": "2"}, 2),
    ],
)
def test_the_cores_are_divided_among_the_local_processes(environment, threads, monkeypatch):
    monkeypatch.setattr(hardware, "usable_cores", lambda: 7)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert hardware.training_threads() == threads


@pytest.mark.parametrize(("feature", "bf16"), [("avx512_bf16", True), ("amx_bf16", True), ("avx512_f", False)])
def test_bf16_is_chosen_only_where_the_cpu_has_it(feature, bf16, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {feature: True})
    assert hardware.fast_arguments(use_cpu=True)["bf16"] is bf16


def test_a_misspelt_flag_gets_a_suggestion():
    with pytest.raises(SystemExit, match="Did you mean 'unlabeled_data'"):
        main(["run", "--unlabelled_data=inbox.csv"])


@pytest.mark.parametrize(
    ("width", "classes", "rows", "rate", "epochs"),
    [(768, 2, 67_000, 3e-5, 1), (768, 77, 9000, 1e-4, 5), (384, 12, 960, 2e-4, 10), (1024, 3, 9000, 1.3e-5, 3)],
)
def test_a_teachers_fine_tuning_suits_its_width_and_its_data(width, classes, rows, rate, epochs):
    assert defaults.teacher_rate(SimpleNamespace(hidden_size=width), classes) == rate
    assert defaults.teacher_epochs(tiny.arguments(per_device_train_batch_size=32), rows, classes) == epochs


def test_the_default_epochs_count_the_windows_of_long_texts(monkeypatch):
    rows = every_task.rows("token-classification", 100)
    Path("long.jsonl").write_text("".join(json.dumps({k: v * 40 for k, v in row.items()}) + "\n" for row in rows))
    given = {"teacher": tiny.save(tiny.teacher().base_model, "teacher"), "data": "long.jsonl"}
    given |= {"output_dir": "run", "student_layers": 1, "max_length": 16, "per_device_train_batch_size": 1}
    monkeypatch.setattr(stages, "_train", lambda trainer, target: trainer.save_model(target))
    with prepared(given) as (run, job):
        run.recall(job.contents())
        stages.fine_tune_teacher(run, job)
        build_student(run, job)
    # One row for each text would make them 4 and 6.
    assert (run.given["teacher_epochs"], run.args.num_train_epochs) == (1, 3)


def test_a_replay_with_another_depth_gets_that_depths_defaults_and_keeps_the_users_settings(monkeypatch):
    teacher, data = tiny.save(tiny.teacher(layers=8), "teacher"), tiny.write_csv("a.csv", ROWS[:60])
    distill(teacher, None, data, "run", student_layers=2, max_steps=1, alpha=0.5, baseline=False, threads=1)

    def stop(trainer, *_):
        raise StopIteration(trainer.args)

    monkeypatch.setattr(DistillationTrainer, "train", stop)
    with pytest.raises(StopIteration) as stopped:
        main(["run", "--config", "run/config.yaml", "--student_layers", "4", "--output_dir", "deeper"])
    args = stopped.value.value
    assert (args.layer_map, args.learning_rate, args.alpha) == ([(1, 2), (2, 4), (3, 6)], 9e-4 / 4, 0.5)


@pytest.mark.usefixtures("no_training")
@pytest.mark.parametrize("marks", [{"is_quantized": True}, {"hf_device_map": {"bert": 0, "classifier": "cpu"}}])
def test_a_teacher_that_the_report_could_not_move_is_refused_at_the_start(marks):
    vars(teacher := tiny.teacher()).update(marks)
    with pytest.raises(DistillError, match="quantized or spread over devices"):
        distill(teacher, None, tiny.write_csv("a.csv", ROWS[:40]), teacher_tokenizer=tiny.tokenizer(), **QUICK)

import json
import math
import os
import resource
import signal
import tracemalloc
import zipfile
from pathlib import Path

import pandas as pd
import pytest
import torch
from filelock import FileLock

from hf_distill import DistillError, Predictor, distill, limits, make_student
from hf_distill.serving.manifest import read_manifest, write_manifest
from hf_distill.training.progress import ProgressBar
from hf_distill.workflows import defaults, stages
from hf_distill.workflows import distill as workflow
from hf_distill.workflows.flags import read_flags
from hf_distill.workflows.preparation import prepared
from tests import tiny

ROWS = tiny.reviews(150, seed=11)
QUICK = {"student_layers": 1, "data": "reviews.csv", "output_dir": "run", "threads": 1, "baseline": False, "augment": 0}

OWN_CODE = """
from pathlib import Path
from transformers import BertConfig, BertForSequenceClassification

Path("code_ran").touch()

class OwnConfig(BertConfig):
    model_type = "own"

class OwnClassifier(BertForSequenceClassification):
    config_class = OwnConfig
"""


@pytest.fixture(autouse=True)
def _data(_isolated):
    tiny.write_csv("reviews.csv", ROWS)


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def test_a_run_killed_at_every_stage_ends_with_the_same_models():
    tiny.save(tiny.model(dropout=0.1, spread=0.05).base_model, "base")
    flags = ["--teacher", "base", "--data", "reviews.csv", "--student_layers", "1", "--student_dropout", "0.1"]
    output = tiny.python("-u", "-m", "tests.interrupted", "run", *flags, "--threads", "1", "--num_train_epochs", "3")

    for model in ("teacher", "student", "baseline"):
        assert weights(f"killed/{model}") == weights(f"whole/{model}"), model
    killed, whole = (
        [path.relative_to(folder) for path in sorted(Path(folder).rglob("*"))] for folder in ("killed", "whole")
    )
    assert killed == whole
    assert output.stdout.count("Going on with the unfinished run") == 8
    assert "| 2/12" in output.stderr  # from a checkpoint within an epoch
    assert output.stderr.count("Distilling:   0%") == 2  # it began once in each folder


@pytest.mark.parametrize("kilobytes", [12, 40])
def test_a_full_disk_gets_a_message_and_the_same_command_goes_on(trained_teacher, kilobytes):
    # A limit on the size of files fails a write half way, as a full disk does: of the weights, or of the optimizer.
    before, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000 * kilobytes, before[1]))
    try:
        with pytest.raises(DistillError, match=r"is full\. Nothing is lost"):
            distill(trained_teacher, **QUICK)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)
    assert Predictor.from_pretrained(distill(trained_teacher, **QUICK).student_dir)("the film")


def test_a_changed_teacher_data_set_or_setting_is_never_resumed_in_silence(trained_teacher, monkeypatch):
    def interrupt(_, args, state, *rest, **more):
        if state.global_step == 6:
            raise KeyboardInterrupt

    monkeypatch.setattr(ProgressBar, "on_step_end", interrupt)
    with pytest.raises(KeyboardInterrupt):
        distill(trained_teacher, **QUICK)
    changes = {
        "teacher": {"teacher": tiny.save(tiny.teacher(), "other")},
        "data set": {"data": tiny.write_csv("more.csv", [*ROWS, ("one more", "good")])},
        "alpha": {"alpha": 0.5},
    }
    for name, change in changes.items():
        with pytest.raises(DistillError, match=f"from an unfinished run with another {name}\\. Choose"):
            distill(**{"teacher": trained_teacher, **QUICK, **change})
    assert Path("run/student_checkpoints/checkpoint-4").exists()


@pytest.mark.parametrize(
    "options",
    [{"max_steps": 6}, {"eval_strategy": "steps", "eval_steps": 3, "max_steps": 7}, {"save_strategy": "best"}],
)
def test_the_best_weights_ship_on_any_schedule_even_from_a_folder_that_moved(trained_teacher, options, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    # The loss falls, so asking for the highest makes an early evaluation the best.
    options = {**QUICK, **options, "baseline": True, "learning_rate": 3e-3, "metric_for_best_model": "loss"}
    options |= {"greater_is_better": True, "lr_scheduler_type": "constant", "teacher": trained_teacher}
    monkeypatch.setattr(workflow, "_deliver", lambda *_: {})
    distill(**options | {"output_dir": "whole"})
    with monkeypatch.context() as patch:
        patch.setattr(stages, "replacing", lambda *_, **__: stop())
        with pytest.raises(KeyboardInterrupt):
            distill(**options)
    distill(**options | {"output_dir": Path("run").rename("moved")})

    assert weights("moved/student") == weights("whole/student")
    history = json.loads(Path("moved/.work/progress.json").read_text())["done"]["student"]["history"]
    losses = [entry["eval_loss"] for entry in history if "eval_loss" in entry]
    assert max(losses) != losses[-1]
    assert json.loads(Path("moved/student/distillation.json").read_text())["validation"]["loss"] == max(losses)


def test_two_runs_in_one_folder_are_refused(trained_teacher):
    Path("run/.work").mkdir(parents=True)
    with FileLock("run/.work/lock"), pytest.raises(DistillError, match="Another run is using run"):
        distill(trained_teacher, **QUICK)


def test_a_models_own_code_runs_only_on_request(trained_teacher):
    folder = tiny.save(make_student(trained_teacher, 4), "own")
    (folder / "modeling_own.py").write_text(OWN_CODE)
    classes = {
        "AutoConfig": "modeling_own.OwnConfig",
        "AutoModelForSequenceClassification": "modeling_own.OwnClassifier",
    }
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))

    with pytest.raises(DistillError, match="pass --trust_remote_code"):
        distill(folder, trained_teacher, **QUICK)
    assert not Path("code_ran").exists()
    assert distill(folder, trained_teacher, trust_remote_code=True, **QUICK).metrics["teacher"]["accuracy"] > 0.9
    assert Path("code_ran").exists()


def test_a_pickled_checkpoint_loads_as_weights_only():
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("code_ran",)

    tiny.model().config.save_pretrained("pickled")
    torch.save({"weight": MakesAFolder()}, "pickled/pytorch_model.bin")
    with pytest.raises(DistillError, match="holds more than weights"):
        make_student("pickled", 1)
    assert not Path("code_ran").exists()


def sparse(name, size):
    with open(name, "wb") as file:
        file.truncate(size)
    return name


def swelling_workbook():
    with zipfile.ZipFile("a.xlsx", "w") as archive:
        archive.writestr("xl/sharedStrings.xml", "")
        archive.filelist[0].file_size = limits.WORKBOOK_BYTES + 1
    return "a.xlsx"


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sparse("a.csv", 10**10), "line 1: longer than the limit"),
        (lambda: sparse("a.jsonl", 10**10), "line 1: longer than the limit"),
        (lambda: sparse("a.json", 10**10), "past the limit of 200 MB"),
        (swelling_workbook, "past the limit of 500 MB"),
        (lambda: tiny.write_csv("a.csv", [("a" * 1_000_001, "b")]), "past the limit of 1,000,000"),
        (lambda: pd.DataFrame({"text": "a", "label": range(10_001)}), "limit of 10,000 different labels"),
    ],
)
def test_input_past_a_limit_is_refused_in_little_memory(make, message):
    data = make()
    tracemalloc.start()
    try:
        with pytest.raises(DistillError, match=message):
            tiny.read_corpus(data)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


def test_a_text_at_the_limit_is_served_and_one_past_it_is_not(exported):
    predictor = Predictor.from_pretrained(exported)
    assert predictor("great " * (limits.TEXT_CHARACTERS // 6))[0]["label"] == "good"
    with pytest.raises(DistillError, match="past the limit"):
        predictor("a" * (limits.TEXT_CHARACTERS + 1))


def test_a_config_that_is_huge_or_could_swell_is_refused():
    Path("aliases.yaml").write_text("notes: &a [x, x]\nclass_names: [*a, *a]\n")
    for name, message in ((sparse("huge.yaml", 10**10), "past the limit of 1 MB"), ("aliases.yaml", "has an alias")):
        with pytest.raises(DistillError, match=message):
            read_flags(["--config", name])


@pytest.mark.parametrize(
    ("role", "place"),
    [
        ("teacher", "run/student"),
        ("student", "run/student"),
        ("student", "run/baseline"),
        ("student", "run/student_checkpoints/checkpoint-5"),
        ("teacher", "run/teacher"),
    ],
)
def test_overwriting_spares_a_model_that_the_run_reads(role, place, trained_teacher):
    tiny.write_csv("reviews.csv", ROWS)
    network = tiny.model(layers=2)
    weights = Path(tiny.save(network.base_model if place == "run/teacher" else network, place), "model.safetensors")
    before = weights.read_bytes()
    with pytest.raises(DistillError, match=f"would replace {place}, which it reads"):
        distill(**{"teacher": trained_teacher, role: place}, overwrite=True, **QUICK)
    assert weights.read_bytes() == before


def test_a_teacher_is_reused_only_with_the_tokenizer_that_it_was_tuned_with(capsys):
    tiny.write_csv("reviews.csv", ROWS)
    options = {"teacher": tiny.save(tiny.model(layers=2).base_model, "base"), "teacher_epochs": 0.1, **QUICK}

    def is_reused(tokenizer):
        with prepared(options | {"overwrite": True}, tokenizer) as (run, job):
            run.recall(job.contents())
            stages.fine_tune_teacher(run, job)
        return "Reusing" in capsys.readouterr().out

    used = tiny.tokenizer()
    used(["a film", "it"], padding=True, truncation=True, max_length=8)
    reordered = tiny.tokenizer((*tiny.VOCABULARY[:5], *tiny.VOCABULARY[:4:-1]))
    assert list(map(is_reused, (tiny.tokenizer(), used, reordered))) == [False, True, False]

    record = read_manifest(Path("run/teacher"))
    del record["processor"]
    write_manifest(Path("run/teacher"), record)
    assert is_reused(reordered)


def test_a_resumed_run_keeps_the_epochs_that_it_began_with(trained_teacher, monkeypatch):
    def stop(self, args, state, *_args, **_kwargs):
        if state.epoch > 1:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ProgressBar, "on_step_end", stop)
        with pytest.raises(KeyboardInterrupt):
            distill(trained_teacher, **QUICK)
    monkeypatch.setattr(defaults, "student_epochs", lambda *_: 2)
    record = read_manifest(distill(trained_teacher, **QUICK).student_dir)
    assert record["steps"] == 6 * math.ceil(record["data"]["rows"] / 32)
    assert record["settings"]["num_train_epochs"] == 6

"""Real runs with each problem that the report diagnoses, and one with none."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import sync_playwright
from sklearn.metrics import accuracy_score, confusion_matrix, f1_score
from transformers import AutoModelForSequenceClassification, pipeline

from hf_distill import GateError, Predictor, distill
from hf_distill.cli import main
from hf_distill.report.diagnosis import overfitted_teacher, poor_calibration, weak_teacher
from tests import every_task, tiny

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium")
TEST = tiny.reviews(200, seed=21)
UNSEEN = [row for row in tiny.reviews(700, seed=22) if row not in TEST]


def report_of(folder):
    return json.loads(Path(folder, "report.json").read_text(encoding="utf-8"))


def findings(folder):
    return {finding["name"] for finding in report_of(folder)["findings"]}


def write_splits(folder, **splits):
    for name, rows in splits.items():
        tiny.write_csv(Path(folder, f"{name}.csv"), rows)
    return Path(folder)


def report(teacher, student, data, *flags):
    given = ["--teacher", teacher, "--student", student, "--data", data, "--output_dir", "out", "--threads", 1, *flags]
    main(["report", *map(str, given)])
    return report_of("out")


def fresh_student():
    return tiny.model(layers=1, width=24, spread=0.05)


def test_a_healthy_run_has_five_models_no_finding_and_no_text_in_the_card(trained_teacher, capsys):
    few_labels = [(text, label if row < 9 else "") for row, (text, label) in enumerate(UNSEEN[:600])]
    data = write_splits("data", train=few_labels, validation=UNSEEN[600:], test=TEST)
    Path("other.txt").write_text("\n".join(" ".join(tiny.FILLERS[start:]) for start in range(9)))
    rates = {"learning_rate": 3e-3, "baseline_learning_rate": 3e-3, "num_train_epochs": 10}

    distill(trained_teacher, fresh_student(), data, "run", threads=1, ood_data="other.txt", max_drop=5, **rates)

    result = report_of("run")
    assert result["findings"] == []
    assert [model["key"] for model in result["models"]] == ["teacher", "rival", "baseline", "student", "int8"]
    assert "Against labels alone, distillation helped" in capsys.readouterr().out
    steps = [
        json.loads(Path("run", name, "distillation.json").read_text())["steps"] for name in ("student", "baseline")
    ]
    assert steps == [190, 190]
    assert result["models"][3]["parameters"] == fresh_student().num_parameters()
    assert all(0 < model["p50_ms"] <= model["p95_ms"] and model["texts_per_second"] > 0 for model in result["models"])
    assert result["loss"]["terms"].keys() == {"soft", "hard"}
    assert [gate["passed"] for gate in result["gates"]] == [True]

    changes = {each["perturbation"]: each["changes"]["teacher"] for each in result["robustness"]}
    assert (changes["case"]["difference"], changes["truncation"]["outcome"]) == (0, "loss")  # its tokenizer lower-cases
    scores = [
        each["score"]
        for each in pipeline("text-classification", str(trained_teacher))(Path("other.txt").read_text().splitlines())
    ]
    assert result["out_of_distribution"]["models"]["teacher"]["confidence"] == pytest.approx(np.mean(scores), abs=1e-5)
    published = Path("run/student/README.md").read_text() + Path("run/student/distillation.json").read_text()
    assert result["verdict"] in published
    assert not any(text in published for text, _ in TEST if len(text) > 20)


def test_a_student_that_cannot_learn_is_diagnosed_and_a_missed_gate_keeps_every_file(trained_teacher, hub):
    data = write_splits("data", train=UNSEEN[:100] + TEST[:20], test=TEST)
    options = {"hidden_weight": 1e4, "max_length": 12, "threads": 1, "push_to_hub": True, "max_drop": 1}
    with pytest.raises(GateError, match=r"--max_drop 1 is missed: \d\d\.\d\d points of accuracy lost"):
        distill(trained_teacher, tiny.model(layers=1, width=2), data, "run", **options)
    problems = {"Student too small", "One loss term dominates", "No better than labels alone"}
    assert findings("run") >= problems | {"Test rows in training", "Truncated texts"}
    assert report_of("run")["models"][0]["metrics"]["accuracy"] > 0.95  # the teacher is not cut to the student's length
    assert Predictor.from_pretrained("run/student")("the film")
    assert Path("run/report.html").exists()
    assert hub.repositories["tester/run"].uploads == []


def test_a_teacher_that_memorised_noise_is_weak_and_overfitted(exported):
    noise = [(text, tiny.CLASSES[row % 3]) for row, (text, _) in enumerate(UNSEEN[:24])]
    teacher = tiny.save(tiny.learn(tiny.model(width=32, spread=0.05), noise), "teacher")
    report(teacher, exported, write_splits("data", train=noise, test=TEST))
    assert findings("out") >= {"Weak teacher", "Overfitted teacher"}


def figures(accuracy, rows_by_class, **training_rows):
    models = [{"key": "teacher", "metrics": {"accuracy": accuracy}}]
    test = {"classes": [{"rows": rows} for rows in rows_by_class], "scored_rows": sum(rows_by_class)}
    return {"measure": "accuracy", "models": models, "differences": [], "training_rows": training_rows, **test}


def test_a_teacher_is_not_blamed_for_a_test_file_of_one_class_or_for_three_lucky_rows():
    assert weak_teacher(figures(0.995, [200])) is None
    assert overfitted_teacher(figures(0.85, [100, 100], teacher_accuracy=1, labelled=3)) is None
    assert overfitted_teacher(figures(0.85, [100, 100], teacher_accuracy=1, labelled=300))


def test_a_reranker_is_not_called_overfitted_for_having_fewer_candidates_in_training():
    Path("data").mkdir()
    for seed, name in enumerate(("train", "test")):
        texts = [text for text, _ in tiny.reviews(120, seed)]
        tiny.write_csv(f"data/{name}.csv", zip(texts[::2], texts[1::2]), header=("query", "positive"))
    teacher, student = every_task.saved_teacher("reranking"), tiny.save(every_task.model("reranking"), "student")
    assert report(teacher, student, "data", "--task", "reranking")["training_rows"]["teacher_accuracy"] is None


def test_masked_language_models_of_other_tokens_are_not_compared():
    backwards = tiny.tokenizer((*tiny.VOCABULARY[:5], *tiny.VOCABULARY[:4:-1]))
    student = tiny.save(every_task.model("masked-lm"), "student", backwards)
    with pytest.raises(SystemExit, match="cannot fill the same masks"):
        report(every_task.saved_teacher("masked-lm"), student, every_task.write("masked-lm"))


def test_a_timid_teacher_is_blamed_and_its_student_is_not():
    teacher = tiny.save(tiny.model(spread=0.02), "teacher")  # it gives every class a third
    data = write_splits("data", train=UNSEEN[:100], test=TEST)
    distill(teacher, "ngrams", data, "run", alpha=0.97, augment=0, max_drop=1, threads=1)
    assert findings("run") == {"Weak teacher"}  # and the n-grams do not inherit its doubt
    timid = report_of("run")
    timid["models"][-1]["metrics"]["calibration_error"] = 0.6
    assert "60 points from its chance" in poor_calibration(timid)[0]
    assert re.search(r"is met: \d\d\.\d\d points of accuracy gained", Path("run/report.html").read_text())


def test_models_that_we_did_not_train_show_int8_damage_and_are_left_untouched(trained_teacher, monkeypatch):
    # As if the built-in texts, by which an export mends a model, did not show the damage.
    monkeypatch.setattr("hf_distill.deploy.validation.Validation.allows", lambda *_: True)
    student = AutoModelForSequenceClassification.from_pretrained(trained_teacher)
    tiny.spoil_for_int8(student)
    before = sorted(tiny.save(student, "student").iterdir())

    with pytest.raises(SystemExit, match="3"):
        report(trained_teacher, "student", tiny.write_csv("test.csv", TEST), "--max_latency_ms", 1e-6)

    assert findings("out") == {"int8 damage"}
    assert "and loses accuracy" in report_of("out")["verdict"]
    assert sorted(Path("student").iterdir()) == before
    with pytest.raises(SystemExit, match="already holds"):
        report(trained_teacher, "student", "test.csv")


def test_the_figures_equal_those_of_a_pipeline_and_scikit_learn(trained_teacher, exported):
    # The texts get a second cue, so that the models make mistakes; the teacher has its classes in another order.
    rows = [(f"{text} {UNSEEN[row][0]}", label) for row, (text, label) in enumerate(TEST)]
    teacher = tiny.learn(tiny.model(width=32, spread=0.05, seed=3))
    teacher.classifier.weight.data, teacher.classifier.bias.data = (
        torch.flip(p, [0]) for p in teacher.classifier.parameters()
    )
    teacher.config.id2label = dict(enumerate(tiny.CLASSES[::-1]))

    result = report(tiny.save(teacher, "teacher"), exported, tiny.write_csv("test.csv", rows))

    texts, gold = map(list, zip(*rows))
    served = Predictor.from_pretrained(exported, threads=1)
    answers = {
        "teacher": pipeline("text-classification", "teacher")(texts),
        "int8": [served(text)[0] for text in texts],
    }
    labels = {key: [each["label"] for each in answered] for key, answered in answers.items()}
    for key, predicted in labels.items():
        (metrics,) = [model["metrics"] for model in result["models"] if model["key"] == key]
        assert metrics["accuracy"] == pytest.approx(accuracy_score(gold, predicted))
        assert metrics["macro_f1"] == pytest.approx(f1_score(gold, predicted, average="macro"))
        assert metrics["agreement"] == pytest.approx(accuracy_score(labels["teacher"], predicted))
    matrix = confusion_matrix(gold, labels["int8"])
    for cell in result["confusion"]:
        assert cell["rows"] == matrix[tiny.CLASSES.index(cell["target"]), tiny.CLASSES.index(cell["predicted"])]
    assert [each["int8"] for each in result["classes"]] == pytest.approx(matrix.diagonal() / matrix.sum(1))
    wrong = [row for row in range(len(rows)) if labels["teacher"][row] == gold[row] != labels["int8"][row]]
    expected = sorted((answers["int8"][row]["score"] for row in wrong), reverse=True)[:50]
    assert expected
    assert [mistake["confidence"] for mistake in result["mistakes"]] == pytest.approx(expected)
    assert {mistake["text"][0] for mistake in result["mistakes"]} <= {texts[row] for row in wrong}


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
def test_the_page_in_chromium_with_150_classes_and_markup_in_the_data():
    markup = "<img src=x onerror=document.title=1></td><script>document.title=2</script>"
    names = [f"{markup} {number}" if number % 2 else f"class {number}" for number in range(150)]
    teacher, student = (tiny.save(tiny.model(classes=names, seed=seed, spread=1.0), f"model{seed}") for seed in (0, 1))
    texts = [f"{text} {markup}" for text, _ in UNSEEN[:450]]
    answers = pipeline("text-classification", str(teacher))(texts, truncation=True, max_length=64)
    rows = [(text, answers[row]["label"] if row % 3 == 0 else names[row // 3]) for row, text in enumerate(texts)]
    result = report(teacher, student, tiny.write_csv("test.csv", rows))

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(viewport={"width": 1200, "height": 800})
        events = []
        page.on("request", lambda request: events.append(request.url))
        page.on("console", lambda message: events.append(message.text))
        page.goto(Path("out/report.html").resolve().as_uri())

        assert events == [page.url]
        assert page.title() == "Distillation report"
        assert page.locator("img, script").count() == 0
        assert result["mistakes"][0]["text"][0] in page.inner_text("body")
        assert page.inner_text("h1") == result["verdict"]
        assert page.locator(".models").bounding_box()["y"] < 300
        assert page.locator("svg circle").count() == 3
        assert page.locator(".matrix tr").count() == 1 + 15 + 1
        assert sum(int(cell or 0) for cell in page.locator(".matrix td").all_inner_texts()) == len(rows)
        assert page.locator(".bar").count() == 150
        assert page.locator("details .bar").count() == 135
        for width in (1200, 400):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width

"""Texts without labels, variants, `hf-distill label`, and runs without a teacher."""

import json
import random
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pytest
import torch
from transformers import pipeline

from hf_distill import DistillationTrainer, DistillError, Predictor, distill
from hf_distill.cli import main
from hf_distill.data import augmentation
from hf_distill.data.soft_labels import SoftLabels
from hf_distill.texts import spaced_words
from hf_distill.workflows import labellers
from hf_distill.workflows.preparation import prepared
from tests import every_task, tiny

ROWS = tiny.reviews(420, seed=11)
SPLITS = {"train": ROWS[:120], "validation": ROWS[120:170], "test": ROWS[170:220]}
QUICK = {"output_dir": "run", "threads": 1, "learning_rate": 3e-3, "num_train_epochs": 12}


@pytest.fixture
def data():
    for name, rows in SPLITS.items():
        tiny.write_csv(f"data/{name}.csv", rows)
    return "data"


@pytest.fixture
def base():
    return tiny.save(tiny.model(layers=1, width=32, spread=0.05).base_model, "base")


def lessons(**given):
    with prepared({"output_dir": "run", "student_layers": 1, "threads": 1, **given}) as (_, job):
        return list(job.lessons)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("I don't  know, Zoë.", [" I", " don't", "  know,", " Zoë."]),
        ("NBA总决赛3场", [" NBA", "总", "决", "赛", "3", "场"]),
        ("मेरा नाम", [" मेरा", " नाम"]),
        ("น้ำดี", ["น้", "ำ", "ดี"]),
        (" ", []),
    ],
)
def test_words_keep_their_marks_in_any_script(text, words):
    assert spaced_words(text) == words


def test_a_variant_is_made_of_the_two_texts_words():
    generator = random.Random(0)
    made = {augmentation.variant("今天天气很好", "股市大跌", False, generator) for _ in range(100)}
    assert len(made) > 30
    assert set("".join(made)) == set("今天气很好股市大跌")
    pairs = [augmentation.variant(("a b c", "d e f"), ("g", "h"), False, generator) for _ in range(30)]
    assert all(first == "a b c" or second == "d e f" for first, second in pairs)


def test_added_texts_have_no_gold_label_and_none_is_held_out(trained_teacher, data):
    held_out = {text for name in ("validation", "test") for text, _ in SPLITS[name]}
    tiny.write_csv("more.csv", [*ROWS[220:], *((f" {text.upper()}", label) for text, label in ROWS[100:220])])

    found = lessons(teacher=trained_teacher, data=data, unlabeled_data="more.csv", augment=20)

    assert [(text, tiny.CLASSES[label]) for text, label in found[:120]] == SPLITS["train"]
    assert found[120:320] == [(text, None) for text, _ in ROWS[220:]]
    assert len(found) > 3000
    assert {label for _, label in found[120:]} == {None}
    assert not held_out & {text.lower().strip() for text, _ in found}


@pytest.mark.parametrize("sheets", [{"old": 220, "new": 300}, {"the only one": 300}])
def test_a_sheets_name_applies_to_added_texts_where_they_need_one(trained_teacher, data, sheets):
    book = openpyxl.Workbook(write_only=True)
    for name, start in sheets.items():
        sheet = book.create_sheet(name)
        for text in ["text", *(text for text, _ in ROWS[start : start + 20])]:
            sheet.append([text])
    book.save("more.xlsx")
    found = lessons(teacher=trained_teacher, data=data, unlabeled_data="more.xlsx", sheet="new", augment=0)
    assert found[120:] == [(text, None) for text, _ in ROWS[300:320]]


def test_classes_get_variants_unless_the_user_sets_the_epochs(trained_teacher, data):
    assert 400 < len(lessons(teacher=trained_teacher, data=data)) <= 480
    assert len(lessons(teacher=trained_teacher, data=data, num_train_epochs=2)) == 120


def test_scores_get_variants_too_and_no_variant_has_a_gold_score():
    given = {"teacher": every_task.saved_teacher("regression"), "data": every_task.write("regression")}
    plain, varied = lessons(**given, augment=0), lessons(**given)
    assert 3 * len(plain) < len(varied) <= 4 * len(plain)
    assert sorted(row for row in varied if row[1] is not None) == sorted(plain)


def test_label_writes_the_pipelines_probabilities_and_keeps_each_row(trained_teacher):
    names = datasets.ClassLabel(names=tiny.CLASSES)
    table = {"id": [7, 8], "text": ["a great film", ""], "label": [2, 0]}
    datasets.Dataset.from_dict(table).cast_column("label", names).to_parquet("texts.parquet")

    main(["label", "--teacher", str(trained_teacher), "--data", "texts.parquet", "--output", "soft.jsonl"])

    first, second = lines("soft.jsonl")
    expected = pipeline("text-classification", model=str(trained_teacher))("a great film", top_k=None)
    assert first["soft_labels"]["format_version"] == 1
    assert first["soft_labels"]["probabilities"] == pytest.approx({e["label"]: e["score"] for e in expected}, abs=5e-3)
    assert (first["id"], first["label"]) == (7, "good")
    assert second == {"id": 8, "text": "", "label": "bad", "soft_labels": None}
    assert sorted(path.name for path in Path().iterdir()) == ["soft.jsonl", "texts.parquet"]


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_label_halves_its_teacher_on_request(trained_teacher, monkeypatch, name, dtype):
    cells, seen = labellers.ClassLabeller.cells, set()

    def watched(self, teacher, *given):
        seen.update(each.dtype for each in teacher.model.parameters())
        return cells(self, teacher, *given)

    monkeypatch.setattr(labellers.ClassLabeller, "cells", watched)
    Path("texts.txt").write_text("a great film\n")
    main(f"label --teacher {trained_teacher} --data texts.txt --output soft.jsonl --teacher_dtype {name}".split())

    expected = pipeline("text-classification", model=str(trained_teacher))("a great film", top_k=None)
    found = lines("soft.jsonl")[0]["soft_labels"]["probabilities"]
    assert found == pytest.approx({each["label"]: each["score"] for each in expected}, abs=0.02)
    assert seen == {dtype}


def test_label_goes_on_after_a_kill_in_the_middle_of_a_line(trained_teacher, monkeypatch, capsys):
    monkeypatch.setattr(labellers.ClassLabeller, "rows_at_a_time", 50)
    command = ["label", "--teacher", str(trained_teacher), "--data", str(tiny.write_csv("texts.csv", ROWS)), "--output"]
    main([*command, "whole.jsonl"])
    cells, as_cell = iter(range(120)), labellers.as_cell

    def stopping(*given):
        if next(cells, None) is None:
            raise KeyboardInterrupt
        return as_cell(*given)

    with monkeypatch.context() as patch:
        patch.setattr(labellers, "as_cell", stopping)
        with pytest.raises(SystemExit):
            main([*command, "soft.jsonl"])
    with open(".soft.jsonl.partial", "a") as file:
        file.write('{"text": "half a')
    assert not Path("soft.jsonl").exists()
    with pytest.raises(SystemExit, match="another teacher, file or setting"):
        main([*command, "soft.jsonl", "--max_length", "8"])
    main([*command, "soft.jsonl"])

    assert "going on after 100 rows" in capsys.readouterr().out
    assert lines("soft.jsonl") == lines("whole.jsonl")


def test_stored_labels_alone_give_a_measured_student(trained_teacher, base):
    tiny.write_csv("texts.csv", [(text,) for text, _ in ROWS], header=["text"])
    main(["label", "--teacher", str(trained_teacher), "--data", "texts.csv", "--output", "soft.jsonl"])

    result = distill(student=base, data="soft.jsonl", **QUICK)

    assert list(result.metrics) == ["student", "int8"]
    assert result.metrics["int8"]["accuracy"] > 0.9
    assert Predictor.from_pretrained("run/student")(["the plot was dull"])[0]["label"] == "bad"
    card = Path("run/student/README.md").read_text()
    assert "distilled from stored soft labels" in card
    assert "likeliest soft label stands in" in card


def test_hard_labels_alone_give_a_measured_student(base, data, capsys):
    result = distill(student=base, data=data, **QUICK)
    assert list(result.metrics) == ["rival", "student", "int8"]
    assert result.metrics["rival"]["accuracy"] > 0.8
    assert "as fast as the student in PyTorch" in capsys.readouterr().out
    assert "trained on labels alone" in Path("run/student/README.md").read_text()


@pytest.mark.parametrize("form", ["list", "by name"])
def test_stored_labels_train_as_their_teacher_does(form):
    teacher, rows = tiny.teacher().eval(), tiny.dataset()
    with torch.no_grad():
        chances = [teacher(torch.tensor([ids])).logits.softmax(1)[0].tolist() for ids in rows["input_ids"]]
    cells = chances if form == "list" else [dict(zip(tiny.CLASSES[::-1], each[::-1])) for each in chances]
    stored = tiny.trained(teacher_model=None, soft_label_column="p", train_dataset=rows.add_column("p", cells))
    assert tiny.distance(stored, tiny.trained()) < 1e-5


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("[0.2, 0.3, 0.5]", [0.2, 0.3, 0.5]),
        ("{'GOOD': 0.75, 'bad': 0.25}", [0.25, 0, 0.75]),
        ([{"label": "fine", "score": 0.99}], [0, 1, 0]),
        ({"format_version": 1, "probabilities": {"bad": 0.5, "fine": None, "good": 0.5}}, [0.5, 0, 0.5]),
    ],
)
def test_each_form_of_a_soft_label(cell, expected):
    assert np.allclose(SoftLabels("p", tiny.CLASSES, True).read(cell), expected)


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        ('{"bad": 0.5, "good": 0.2}', {}, r"data row 300: A soft label sums to 0\.7"),
        ('{"bad": 0.5, "evil": 0.5}', {}, "data row 300: A soft label has the class.*'evil'"),
        ("[0.5, 0.5]", {}, "2 numbers for 3 classes"),
        ("[2.5, -1, 0]", {}, "not logits"),
        ("", {}, "data row 300: A soft label is"),
        ('{"format_version": 2, "probabilities": {}}', {}, "Upgrade hf_distill"),
        ("[1, 0, 0]", {"class_names": ["no", "yes"]}, "data row 1: .*the classes are 'no', 'yes'"),
        ("[1, 0, 0]", {"max_drop": 1}, "max_drop needs a teacher"),
        ("[1, 0, 0]", {"hidden_weight": 1}, "no hidden states"),
        ("[1, 0, 0]", {"teacher": "base"}, "would each teach the student"),
    ],
)
def test_bad_soft_labels_are_refused_before_training(base, monkeypatch, cell, options, message):
    monkeypatch.setattr(DistillationTrainer, "train", lambda *_: pytest.fail("It should have stopped earlier."))
    good = json.dumps({"bad": 0.2, "fine": 0.3, "good": 0.5})
    tiny.write_csv(
        "soft.csv", [(text, cell if n == 300 else good) for n, (text, _) in enumerate(ROWS, 1)], ("text", "p")
    )
    with pytest.raises(DistillError, match=message):
        distill(student=base, data="soft.csv", soft_label_column="p", **QUICK, **options)


def test_soft_labels_that_contradict_numbered_gold_labels_are_refused(base):
    rows = [
        (text, int(label != "good"), json.dumps({"no": int(label != "good"), "yes": int(label == "good")}))
        for text, label in ROWS
    ]
    tiny.write_csv("soft.csv", [(text, 1 - gold, cell) for text, gold, cell in rows], ("text", "label", "soft_labels"))
    with prepared({"student": base, "data": "soft.csv", **QUICK}) as (_, job):
        assert job.lessons.gold() == job.lessons.soft.argmax(1).tolist()
    tiny.write_csv("soft.csv", rows, ("text", "label", "soft_labels"))
    with pytest.raises(DistillError, match="do not line up"):
        distill(student=base, data="soft.csv", **QUICK)


def test_pairs_that_share_a_topic_still_get_variants(trained_teacher):
    tiny.write_csv("pairs.csv", [(text, "the film", label) for text, label in ROWS], ("text", "text_pair", "label"))
    assert len(lessons(teacher=trained_teacher, data="pairs.csv", augment=1)) > 500


def test_added_queries_get_no_label_from_their_passages():
    tiny.save(tiny.teacher(classes=1), "ranker")
    pairs = [(text, f"{text} it") for text, _ in ROWS]
    for name, rows in (("pairs.csv", pairs[:100]), ("more.csv", pairs[100:150])):
        tiny.write_csv(name, rows, ("query", "positive"))
    given = {"teacher": "ranker", "data": "pairs.csv", "task": "reranking"}

    alone, found = lessons(**given), lessons(**given, unlabeled_data="more.csv", augment=1)

    assert len(found) > 2 * len(alone)
    assert [row for row in found if row[1] is not None] == alone


def test_ngrams_learn_from_soft_labels_with_a_named_tokenizer(base):
    tiny.write_csv("soft.csv", [(text, json.dumps({label: 1})) for text, label in ROWS], ("text", "soft_labels"))
    main(["run", "--student", "ngrams", "--student_tokenizer", "base", "--data", "soft.csv", "--output_dir", "run"])
    assert Predictor.from_pretrained("run/student")(["it was superb"])[0]["label"] == "good"


def test_half_an_emoji_in_a_copied_column_is_written_back(trained_teacher, exported):
    Path("texts.jsonl").write_text('{"text": "a great film", "bio": "cut \\ud83d"}\n')
    given = ["--data", "texts.jsonl", "--text_column", "text", "--output"]
    main(["label", "--teacher", str(trained_teacher), *given, "soft.jsonl"])
    main(["predict", str(exported), *given, "answers.jsonl"])
    assert [lines(name)[0]["bio"] for name in ("soft.jsonl", "answers.jsonl")] == ["cut \ud83d"] * 2


def test_label_stops_at_a_teacher_whose_logits_are_not_finite():
    teacher = tiny.teacher()
    teacher.classifier.bias.data[0] = float("inf")
    given = ["--teacher", str(tiny.save(teacher, "teacher")), "--data", str(tiny.write_csv("texts.csv", ROWS[:5]))]
    with pytest.raises(SystemExit, match="not finite"):
        main(["label", *given, "--output", "soft.jsonl"])

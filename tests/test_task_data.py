"""Each task's data in the forms that people keep it in, and the task that is inferred from it."""

import json
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from hf_distill import DistillError, Predictor, distill, export_onnx
from hf_distill.data.cells import unpacked
from hf_distill.data.corpus import Named, in_order
from hf_distill.data.sources import find_tables
from hf_distill.data.table import ReadOptions
from hf_distill.heads import Head
from hf_distill.tasks import TASKS, task_for_data
from hf_distill.workflows.reading import read_data
from hf_distill.workflows.settings import JobSettings
from tests import every_task, tiny


def saved(rows, name="a.jsonl"):
    if name.endswith("csv"):
        pd.DataFrame(rows).to_csv(name, index=False)
    else:
        Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def read(task, data, **columns):
    """With each class as it is spelt."""
    corpus = tiny.read_corpus(data, task, **columns)
    return list(corpus.splits["train"]), list(corpus.spellings)


def encoded(task, data, max_length=None, classes=None):
    corpus, model, tokenizer = tiny.read_corpus(data, task), every_task.model(task), tiny.tokenizer()
    decoder = TASKS[task].decoder(model, tokenizer, max_length, labels=classes or list(corpus.spellings))
    rows = TASKS[task].arranged(corpus.splits["train"], decoder, tokenizer, scored=False)
    if classes:
        rows = rows.relabelled(lambda label: TASKS[task].renumbered(label, list(map(classes.index, corpus.spellings))))
    return TASKS[task].encode(rows.inputs(), rows.gold(), decoder, tokenizer)


@pytest.mark.parametrize("task", [name for name in every_task.NAMES if name not in ("embeddings", *every_task.WRITERS)])
@pytest.mark.parametrize("form", ["jsonl", "csv"])
def test_with_a_pretrained_teacher_the_data_decides_the_task(task, form):
    every_task.write(task)
    tables = in_order(
        find_tables(saved(every_task.rows(task, 80), f"a.{form}"), None, ReadOptions(), "train")[0], "train"
    )
    head = Head("MaskedLM", "BertForMaskedLM", 2, None, "input_ids")
    if task == "image-classification":
        head = Head("Model", "Dinov2Model", 2, None, "pixel_values")
    assert task_for_data(head, tables, Named()).name == task


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        (["#N/A", *(n % 51 / 10 for n in range(300))], "regression"),
        (sorted(n % 21 / 4 for n in range(2100)), "regression"),
        (sorted(["billing", "billing;bug", "bug"] * 250), "multi-label"),
        (["billing", "bug"] * 100 + ["billing;bug"], "text-classification"),
        (["E849.0", *(f"{250 + n % 20}.1" for n in range(300))], "text-classification"),
    ],
    ids=["a spreadsheet's error", "sorted scores", "sorted lists", "one stray list", "codes"],
)
def test_neither_the_order_of_the_rows_nor_one_cell_decides_the_task(labels, task, tmp_path):
    data = tiny.write_csv("a.csv", [(f"text {number}", label) for number, label in enumerate(labels)])
    found, corpus = read_data(JobSettings(data=data), tiny.model().base_model, {}, tmp_path, "train")
    assert (found.name, len(corpus.splits["train"])) == (task, len(labels))


def test_no_image_of_a_split_is_passed_over():
    for name in ("train/cat/a.png", "train/cat/b.jfif", "test/cat/c.png", "train/bird/2024/d.png"):
        Path("images", name).parent.mkdir(parents=True, exist_ok=True)
        every_task.picture("bad", 0).save(Path("images", name))
    Path("images/train/cat/_thumbs").mkdir()
    Path("images/train/cat/_thumbs/a.png").touch()
    with pytest.raises(DistillError, match="folders of images inside 'bird'"):
        find_tables("images", None, ReadOptions(), "train")
    Path("images/train/bird/2024/d.png").rename("images/train/bird/d.png")
    (table,) = find_tables("images", None, ReadOptions(), "train")[0]["train"]
    assert [row["label"] for row in table.rows] == ["bird", "cat", "cat"]


def test_a_sentence_model_is_a_start_for_a_classifier_if_the_data_has_classes():
    head = Head.of(every_task.teacher("embeddings"))
    for given, task in (("text-classification",) * 2, ("embeddings",) * 2, ("masked-lm", "embeddings")):
        tables = in_order(find_tables(saved(every_task.rows(given, 30)), None, ReadOptions(), "train")[0], "train")
        assert task_for_data(head, tables, Named()).name == task


def test_whole_numbers_in_a_score_column_are_similarities_to_an_embedder():
    rows = [row | {"score": round(row["score"])} for row in every_task.rows("embeddings", 30)]
    tables = in_order(find_tables(saved(rows), None, ReadOptions(), "train")[0], "train")
    assert task_for_data(Head.of(every_task.teacher("embeddings")), tables, Named()).name == "embeddings"


def test_columns_for_some_of_a_teachers_labels_are_refused():
    rows = [(text, int(label == "bad"), int(label == "good")) for text, label in tiny.reviews(60)]
    data = tiny.write_csv("a.csv", rows, ("text", "bad", "good"))
    with pytest.raises(DistillError, match="a column for 2 of the 3 classes"):
        distill(every_task.saved_teacher("multi-label"), None, data, "run", student_layers=1)


LABELS = [("a", ["joy", "fear"]), ("b", ["joy"]), ("c", ["fear"]), ("d", [])]


@pytest.mark.parametrize(
    "make",
    [
        lambda: saved([{"text": text, "labels": labels} for text, labels in LABELS]),
        lambda: saved([{"text": text, "labels": labels} for text, labels in LABELS], "a.csv"),
        lambda: saved([{"text": text, "labels": np.array(labels)} for text, labels in LABELS], "a.csv"),
        lambda: saved([{"text": text, "tags": "; ".join(labels) or "[]"} for text, labels in LABELS], "a.csv"),
        lambda: saved([{"id": 7, "text": t, "joy": int("joy" in c), "fear": "fear" in c} for t, c in LABELS], "a.csv"),
        lambda: tiny.write_csv(
            "a.csv", [(t, *(1 if n in c else "" for n in ("joy", "fear"))) for t, c in LABELS], ("text", "joy", "fear")
        ),
        lambda: pd.DataFrame([{"text": text, "labels": np.array(labels)} for text, labels in LABELS]),
        lambda: datasets.Dataset.from_dict({"text": [*"abcd"], "labels": [[1, 0], [1], [0], []]}).cast_column(
            "labels", datasets.List(datasets.ClassLabel(names=["fear", "joy"]))
        ),
    ],
)
def test_every_form_of_several_labels_gives_the_same_rows(make):
    rows, names = read("multi-label", make())
    assert [(text, [names[number] for number in label]) for text, label in rows] == LABELS


def test_a_stray_cell_does_not_cost_a_column_its_label():
    with pytest.raises(DistillError, match="data row 3: The column 'joy' holds 'n/a'"):
        read(
            "multi-label", tiny.write_csv("a.csv", [("a", 1, 0), ("b", 0, 1), ("c", "n/a", 1)], ("text", "joy", "fear"))
        )


def test_a_vector_of_zeros_and_ones_is_not_a_list_of_classes():
    rows, names = read(
        "multi-label", saved([{"text": "a", "labels": [0, 0, 1]}, {"text": "b", "labels": [1.0, 1.0, 0.0]}])
    )
    assert [[names[number] for number in label] for _, label in rows] == [["2"], ["0", "1"]]


WORDS, TAGS = ["the", "very", "dull", "film"], ["O", "B-BAD", "I-BAD", "O"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: saved([{"tokens": WORDS, "pos_tags": [1] * 4, "ner_tags": TAGS}]),
        lambda: saved([{"words": WORDS, "labels": TAGS}], "a.csv"),
        lambda: saved([{"sentence": " ".join(WORDS), "tags": " ".join(TAGS)}], "a.csv"),
        lambda: saved([{"text": " ".join(WORDS), "entities": [{"start": 4, "end": 13, "label": "BAD"}]}], "a.csv"),
        lambda: saved([{"text": "  " + " ".join(WORDS), "label": [[6, 15, "BAD"]]}]),
        lambda: (
            Path("a.conll").write_text(
                "-DOCSTART- O\n\n# sent_id = 1\n" + "".join(f"{w} NN\t{t}\r\n" for w, t in zip(WORDS, TAGS))
            )
            and "a.conll"
        ),
        lambda: (
            Path("a.conll").write_text("".join(f"{n}\t{w}\t{t}\n" for n, (w, t) in enumerate(zip(WORDS, TAGS), 1)))
            and "a.conll"
        ),
    ],
)
def test_every_form_of_tags_labels_the_same_tokens(make):
    assert encoded("token-classification", make(), classes=every_task.TAGS)["labels"] == [[-100, 0, 1, 2, 0, -100]]


def test_a_word_with_marks_in_it_is_tagged_on_each_token_that_the_decoder_will_read():
    rows = saved([{"tokens": ["b.c.", "xyz"], "tags": ["B-GOOD", "B-BAD"]}])
    # [CLS] b . c . x ##y ##z [SEP]
    assert encoded("token-classification", rows, classes=every_task.TAGS)["labels"] == [
        [-100, 3, 4, 4, 4, 1, -100, -100, -100]
    ]


def test_an_answer_is_in_the_windows_that_hold_all_of_it():
    context = "it was " * 6 + "very dull" + " it was" * 6
    rows = [
        {
            "question": "plot",
            "context": context,
            "answers": {"text": ["very dull"], "answer_start": [40]},
        },  # it is at 42
        {"question": "plot", "context": "okay", "answers": {"text": [], "answer_start": []}},
        {"question": "plot", "context": "okay", "answers": None},
    ]
    for data in (saved(rows), saved(rows, "a.csv")):
        found = encoded("question-answering", data, max_length=14)
        spans = zip(found["input_ids"], found["start_positions"], found["end_positions"])
        answers = [tiny.tokenizer().decode(ids[start : end + 1]) if start >= 0 else None for ids, start, end in spans]
        assert answers[-2:] == ["[CLS]", None]
        assert {*answers[:-2]} == {"[CLS]", "very dull"}
        assert all(
            ("very dull" in text) == (answer != "[CLS]") for text, answer in zip(found["text_pair"], answers[:-2])
        )


@pytest.mark.parametrize(
    "rows",
    [
        [{"query": "q", "documents": ["a", "b", "c"], "labels": [1, 0, 0]}],
        [{"query": "q", "passage": passage, "relevance": int(passage == "a")} for passage in "abc"],
        [{"query": "q", "positive": "a", "negative_1": "b", "negative_2": "c"}],
        [{"anchor": "q", "positive": "a", "negative": negative} for negative in "bc"],
    ],
)
@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_every_form_of_candidates_gives_the_same_group(rows, name):
    found = encoded("reranking", saved(rows, name))
    assert (found["text"], found["text_pair"], found["labels"]) == (["q"], [["a", "b", "c"]], [[1, 0, 0]])


def test_a_query_with_its_answer_alone_gets_the_nearest_other_passages():
    passages = ["red fox", "blue fox den", "green frog", "grey owl", "red hen", "old oak"]
    found = encoded("reranking", saved([{"question": f"{text}?", "context": text} for text in passages]))
    candidates, labels = (found[name][found["text"].index("red fox?")] for name in ("text_pair", "labels"))
    assert (candidates[:3], labels) == (["red fox", "red hen", "blue fox den"], [1, 0, 0, 0])


def test_numbers_as_spreadsheets_write_them_and_labels_on_another_scale(capsys):
    rows, _ = read(
        "regression",
        tiny.write_csv("a.csv", zip("abcd", ["3,5", " 1e1", "", "0,125"]), ("text", "score"), delimiter=";"),
    )
    assert [label for _, label in rows] == [3.5, 10, None, 0.125]

    splits, task = tiny.read_corpus("a.csv", "regression").splits, TASKS["regression"]
    for teacher, expected in (
        (lambda x: x + 0.01, [3.5, 10, None, 0.125]),
        (lambda x: x / 5 - 1, [-0.3, 1, None, -0.975]),
    ):
        found = task.in_teachers_units(
            splits, lambda texts, teacher=teacher: teacher(np.array([[dict(rows)[text]] for text in texts]))
        )
        assert found["train"].gold() == (expected if expected[0] > 0 else pytest.approx(expected))


def inferred(head, rows, **named):
    tables = in_order(find_tables(saved(rows, "a.csv"), None, ReadOptions(), "train")[0], "train")
    return task_for_data(head, tables, Named(**named)).name


def test_labels_far_from_zero_are_centred_on_the_teachers_scores():
    splits = tiny.read_corpus(
        tiny.write_csv("a.csv", [("a", 85.5), ("b", 91.5)], ("text", "score")), "regression"
    ).splits
    found = TASKS["regression"].in_teachers_units(
        splits, lambda texts: np.array([[3.74 if text == "b" else -3.74] for text in texts])
    )
    assert found["train"].gold() == pytest.approx([-3.6, 3.6])  # a slope of 3.74 / 3, which rounds to 1.2


def test_data_that_only_resembles_another_tasks_is_not_taken_for_it():
    pretrained, scorer = (
        Head("MaskedLM", "", 2, None, "input_ids"),
        Head("SequenceClassification", "", 1, None, "input_ids"),
    )
    numbers = range(30)
    assert (
        inferred(pretrained, [{"query": f"q {n}", "context": "web", "label": n % 3} for n in numbers])
        == "text-classification"
    )
    assert (
        inferred(pretrained, [{"text": f"t {n}", "label": ["4", "5", "4,5"][n % 3]} for n in numbers])
        == "text-classification"
    )
    flagged = [{"text": f"t {n}", "mood": "ab"[n % 2], "verified": n % 2, "shared": 1} for n in numbers]
    assert inferred(pretrained, flagged) == "text-classification"
    assert inferred(scorer, [{"query": f"q {n}", "passage": "p", "score": n / 30} for n in numbers]) == "regression"
    assert inferred(scorer, [{"query": f"q {n // 3}", "passage": f"p {n}", "score": n} for n in numbers]) == "reranking"


def test_relevance_counts_from_the_worst_candidate_and_equal_ones_are_no_label():
    rows = [{"query": query, "docs": ["a", "b"], "labels": labels} for query, labels in (("q", [1, 3]), ("r", [0, 0]))]
    corpus = tiny.read_corpus(saved(rows), "reranking")
    arranged = TASKS["reranking"].arranged(corpus.splits["train"], None, None, scored=True)
    assert {texts[0]: gold for texts, gold in arranged} == {"q": (0, 2), "r": None}
    assert arranged.labelled.sum() == 1


def test_a_test_split_whose_scores_are_all_minus_one_has_none():
    splits = tiny.read_corpus(saved([{"text": text, "label": -1.0} for text in "ab"]), "regression").splits
    assert not TASKS["regression"].in_teachers_units(splits, None)["train"].labelled.any()


def test_a_class_of_images_may_be_named_train():
    for index, name in enumerate(("bus", "train")):
        Path("photos", name).mkdir(parents=True)
        every_task.picture("bad", index).save(f"photos/{name}/1.png")
    assert read("image-classification", "photos")[1] == ["bus", "train"]


def test_thresholds_come_from_vectors_of_labels_and_outlive_a_second_export():
    folder, texts = every_task.saved_teacher("multi-label"), [text for text, _ in tiny.reviews(20)]
    export_onnx(folder, validation_texts=texts, validation_labels=[[1, 1, 1]] * 20)
    assert sum(map(len, Predictor.from_pretrained(folder, quantized=False)(texts))) >= 59  # the last is on the line
    thresholds = Predictor.from_pretrained(folder).settings["thresholds"]
    assert Predictor.from_pretrained(export_onnx(folder, overwrite=True)).settings["thresholds"] == thresholds


@pytest.mark.parametrize(
    ("task", "row", "message"),
    [
        ("token-classification", {"tokens": WORDS, "tags": TAGS[1:]}, "data row 1: 4 words have 3 tags"),
        ("token-classification", {"text": "ab", "spans": [[0, 9, "A"]]}, "is not in its text"),
        ("token-classification", {"text": "ab cd", "spans": [[0, 5, "A"], [3, 5, "B"]]}, "shares a word"),
        ("question-answering", {"question": "q", "context": "c", "answer": "d"}, "'d' is not in its context"),
        ("question-answering", {"text": "q"}, "holds the questions"),
        ("reranking", {"query": "q", "docs": ["a", "b"], "labels": [1]}, r"2 candidate\(s\) have the labels \[1\]"),
        ("reranking", {"query": "q", "passage": "a", "rank": 1}, "could be 'rank'"),
        ("regression", {"text": "a", "score": "1,234"}, "no plain number"),
        ("image-classification", {"image": "absent.png", "label": "a"}, "There is no image"),
        ("image-classification", {"image": "broken.png", "label": "a"}, "broken.png cannot be read"),
    ],
)
def test_a_bad_row_is_refused_with_its_place(task, row, message):
    Path("broken.png").write_bytes(every_task.png(every_task.picture("bad", 0))[:200])
    with pytest.raises(DistillError, match=message):
        read(task, saved([row]))


@pytest.mark.parametrize("stray", ["2,333", "-"])
def test_one_unreadable_score_makes_no_classes_of_the_others(stray):
    scores = [stray, *(f"{number},25" for number in range(20))]
    assert (
        inferred(Head.of(every_task.model("masked-lm")), [{"text": f"text {each}", "label": each} for each in scores])
        == "regression"
    )


@pytest.mark.parametrize("both", ['{"choices": ["joy", "fear"]}', "joy#fear", str(list(np.array(["joy", "fear"])))])
def test_several_labels_among_single_ones_as_tools_export_them(both):
    table = [{"text": f"text {n}", "label": each} for n, each in enumerate(["joy", "fear", both, "C#"])]
    assert inferred(Head.of(every_task.model("masked-lm")), table) == "multi-label"
    rows, classes = read("multi-label", saved(table, "a.csv"))
    assert (classes, rows[2][1]) == (["joy", "fear", "C#"], (0, 1))


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize(
    ("last", "teacher", "task"),
    [
        (["good"], "masked-lm", "text-classification"),
        (["good", "bad"], "masked-lm", "multi-label"),
        ([], "masked-lm", "multi-label"),
        (["good"], "multi-label", "multi-label"),
    ],
)
def test_lists_that_all_hold_one_label_are_classes(name, last, teacher, task):
    labels = [*[["bad"], ["good"]] * 150, last]
    data = saved([{"text": f"text {n}", "label": each} for n, each in enumerate(labels)], name)
    found, corpus = read_data(JobSettings(data=data), every_task.model(teacher), {}, Path(), "train")
    assert (found.name, list(corpus.spellings)) == (task, ["bad", "good"])


def test_what_numpy_writes_inside_a_cell_is_read():
    turns = [{"role": "user", "content": "array(1), {a} {b}"}, {"role": "assistant", "content": "so"}]
    assert unpacked(str(np.array(turns))) == turns
    answers = {"text": np.array(["x"], object), "answer_start": np.array([3], np.int32)}
    assert unpacked(str(answers)) == {"text": ["x"], "answer_start": [3]}
    assert unpacked(str(list(np.arange(2)))) == [0, 1]


def test_a_word_between_tabs_keeps_its_spaces():
    Path("a.conll").write_text("in\tO\nNew York\tB-LOC\ntoday\tO\n")
    assert read("token-classification", "a.conll")[0][0][0] == ("in", "New York", "today")

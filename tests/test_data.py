import json
import tempfile
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, f1_score

from hf_distill import DistillError
from hf_distill.data.labels import check_positions, resolve_classes
from hf_distill.data.readers import read_table
from hf_distill.data.rows import Rows
from hf_distill.data.sources import find_tables
from hf_distill.data.splits import complete_splits
from hf_distill.data.table import ReadOptions
from hf_distill.tasks import TASKS
from tests import tiny
from tests.tiny import read_corpus

ROWS = [('He said "no", twice', "neg"), ("NA", "pos"), ("007", None), ("两行\n文字; 好", "pos"), ("fine", "neg")]
CLASS_LABEL = datasets.ClassLabel(names=["pos", "neg"])


def read(data, split="train", **options):
    corpus = read_corpus(data, **options)
    return listed(corpus.splits[split], list(corpus.spellings))


def listed(rows, names):
    return [(text, None if label < 0 else names[label]) for text, label in zip(rows.inputs(), rows.labels)]


def workbook(name, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(name)
    return name


def written(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def as_dataset():
    labels = [-1 if label is None else CLASS_LABEL.str2int(label) for _, label in ROWS]
    columns = {"idx": range(5), "sentence": [text for text, _ in ROWS], "label": labels}
    return datasets.Dataset.from_dict(columns).cast_column("label", CLASS_LABEL)


def saved(write, name):
    write(name)
    return name


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny.write_csv("a.csv", ROWS),
        lambda: tiny.write_csv("a.CSV", ROWS, header=("\ufeff Text", "LABEL "), delimiter=";"),
        lambda: tiny.write_csv("a.csv", [(), ("text", "label"), *ROWS, ("", "")], header=("Export of May", "")),
        lambda: tiny.write_csv("a.csv", [(i, *row) for i, row in enumerate(ROWS)], header=("", "review", "mood")),
        lambda: tiny.write_csv("a.csv", [("text", "label"), *ROWS], header=("Export of May",)),
        lambda: tiny.write_csv("a.tsv", ROWS, delimiter="\t"),
        lambda: written("a.jsonl", "\n".join(json.dumps({"text": t} | ({"label": c} if c else {})) for t, c in ROWS)),
        lambda: saved(as_dataset().to_parquet, "a.parquet"),
        lambda: saved(as_dataset().save_to_disk, "saved"),
        lambda: workbook("a.xlsx", Data=[("text", "label"), *ROWS], Empty=[], Notes=[["About"], ["Exported in May"]]),
        lambda: workbook("a.xlsx", Data=[[None, "May"], [], *((None, *row) for row in [("Review", "Mood"), *ROWS])]),
        lambda: tiny.write_csv("a.txt", ROWS, delimiter="\t"),
        lambda: tiny.write_csv("a.csv", [("From", "May"), ("text", "label"), *ROWS], header=("sep=|",), delimiter="|"),
        lambda: written("a.json", "\ufeff" + json.dumps([{"text": t, "label": c} for t, c in ROWS], indent=2)),
        lambda: written("a.json", json.dumps({"version": 1, "data": [{"text": t, "label": c} for t, c in ROWS]})),
        lambda: saved(pd.DataFrame(ROWS, columns=["text", "label"]).to_json, "a.json"),
        lambda: saved(datasets.Dataset.from_list([{"text": t, "label": c} for t, c in ROWS]).to_json, "a.json"),
        lambda: tiny.write_csv("a.csv", [("review", "label"), *ROWS], header=("Reviews", "March")),
        lambda: tiny.write_csv("a.csv", [("text", "label"), *ROWS[:2], ("text", "label"), *ROWS[2:]], header=()),
        lambda: workbook(
            "a.xlsx", Data=[("Exported", 2024), ("Review", "Label"), *((t, c or "#N/A") for t, c in ROWS)]
        ),
        lambda: written("a.json", json.dumps([{"Text" if c else "text": t, "label": c} for t, c in ROWS])),
        as_dataset,
        lambda: pd.DataFrame(ROWS, columns=["text", "label"]),
    ],
)
def test_every_form_gives_the_same_rows(make):
    assert read(make()) == ROWS


def test_a_hub_data_set_keeps_its_splits_and_class_names(hub):
    for split in ("train", "test"):
        as_dataset().to_parquet(f"repo/data/{split}-00000-of-00001.parquet")
    hub.host("tester/reviews", Path("repo"))
    for data in ("tester/reviews", "repo/data"):
        corpus = read_corpus(data)
        assert (set(corpus.splits), corpus.class_names) == ({"train", "test"}, ["pos", "neg"])
        assert read(data, "test") == ROWS


def test_a_class_label_with_digits_for_names_is_read_by_index():
    stars = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": ["1", "2", "3"]}).class_encode_column("label")
    assert read(stars) == [("a", "1"), ("b", "2"), ("c", "3")]


def test_a_split_may_come_without_labels_and_other_files_are_named():
    tiny.write_csv("data/train.csv", [("a",)], header=("text",))
    for name in ("test", "test_old"):
        tiny.write_csv(f"data/{name}.csv", [("b", "pos")])
    assert (read("data"), read("data", "test")) == ([("a", None)], [("b", "pos")])
    assert find_tables("data", None, ReadOptions(), "train")[1] == ["test_old.csv"]


def test_what_the_texts_hold_never_decides_the_separator_and_blank_rows_keep_their_place():
    texts = ['"open, and never closed', "a, b", "c, d"]
    assert read(written("a.tsv", "label\ttext\n" + "".join(f"1\t{text}\n" for text in texts))) == [
        (t, "1") for t in texts
    ]
    table = read_table(Path(written("b.csv", 'headline\na; b\n""\nc; d\n')), ReadOptions())
    assert list(table.rows) == [{"headline": "a; b"}, {}, {"headline": "c; d"}]


def test_quotes_in_an_unquoted_tsv_are_text():
    for texts in (['"Great" film', "ok"], ['"open', 'closed"']):
        content = "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
        assert read(written("a.tsv", content)) == [(text, "1") for text in texts]


def test_a_quoted_tsv_stays_quoted_though_one_text_of_several_lines_holds_a_tab():
    rows = [("two\nlines", "a"), ("Name:\tBob\nthanks", "b"), ("and\nmore", "a")]
    pd.DataFrame(rows, columns=["text", "label"]).to_csv("a.tsv", sep="\t", index=False)
    assert read("a.tsv") == rows


@pytest.mark.parametrize("again", [",text,label", ",Text,Label"])
def test_two_joined_exports_with_an_index_have_one_header(again):
    assert read(written("a.csv", f",text,label\n0,fine,pos\n{again}\n0,bad,neg\n")) == [("fine", "pos"), ("bad", "neg")]


@pytest.mark.parametrize("name", ["label_id", "class_index"])
def test_numbered_labels_are_no_identifiers(name):
    content = f"row_id,text,{name},split\n1,fine,1,train\n2,bad,0,train\n"
    assert read(written("a.csv", content)) == [("fine", "1"), ("bad", "0")]
    content = f"text,{name},emotion\n" + "fine,1,joy\nbad,0,fear\n" * 2
    assert read(written("a.csv", content))[:2] == [("fine", "joy"), ("bad", "fear")]


def test_pairs_numbers_and_rows_without_text():
    name = written("a.csv", "hypothesis,premise,label\nb,a,1.0\n,,2\n,,\nd,c, 1\n")
    assert read(name) == [(("a", "b"), "1.0"), (("c", "d"), " 1")]
    assert read_corpus(name).summary() == (
        "Read 2 rows: texts from 'premise' and 'hypothesis', labels from 'label'; "
        "skipped 1 without text; skipped 1 empty."
    )


def test_a_bare_title_is_skipped_and_counted_and_a_side_note_is_no_header():
    name = written("a.csv", "Support tickets\nmessage;queue\n" + "".join(f"text {n};pos\n" for n in range(4)))
    assert read(name) == [(f"text {n}", "pos") for n in range(4)]
    assert "skipped 1 above the header" in read_corpus(name).summary()
    name = workbook("a.xlsx", Data=[["Customer review"], ["one"], ["two", "a note"], ["three"], ["four"]])
    assert [text for text, _ in read(name)] == ["one", "two", "three", "four"]


def test_a_plain_text_file_is_one_text_a_line():
    assert read(written("a.txt", '\ufeff"one", two\r\n\r\nnull\r\n')) == [('"one", two', None), ("null", None)]


def test_a_workbook_with_several_tables_needs_its_sheet_named_and_numbers_become_labels():
    name = workbook("a.xlsx", May=[("text", "label"), ("a", 1)], June=[("text", "label"), (7, 2.0), ("b", 2)])
    with pytest.raises(DistillError, match=r"sheets 'May', 'June'\. Name one with --sheet"):
        read(name)
    assert read(name, sheet="June") == [("7", "2"), ("b", "2")]


def test_columns_and_encodings_can_be_named():
    name = written("a.csv", "标题,正文,栏目\n甲,乙,体育\n", "gb18030")
    assert read(name, text_column="正文", label_column="栏目", encoding="gb18030") == [("乙", "体育")]
    assert read(name, text_column="标题", label_column="none", encoding="gb18030") == [("甲", None)]
    with pytest.raises(DistillError, match="does not decode as utf-8"):
        read(name)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "no header"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "title,body,label\none,two,a\nthree,four,a\n", "which column of a.csv holds the texts"),
        ("a.csv", "text,stars,shop\none,1,x\ntwo,1,x\n", "could be 'stars', 'shop'"),
        ("a.csv", "good film,pos\nfine film,pos\nnice,pos\n", "seems to have no header"),
        ("a.csv", "text,label\none,a\ntwo,a\nwell, three,b\n", "line 4: 3 cells"),
        ("a.csv", "text\nplain\nwell, one\nwell, two\n", "line 3: 2 cells"),
        ("a.csv", 'text,label\n"open,a\ntwo,b\n', "line 2: unexpected end"),
        ("a.csv", "text,gold\n" + "a,\n" * 300 + "b,pos\n", "could be 'gold'"),
        ("a.csv", "text,text\na,b\n", "two columns named 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text"\n', "line 2 is not JSON"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}\n', "multi-label"),
        ("a.parquet", "PAR1", "not a whole Parquet file"),
        ("a.xlsx", "text,label", "not a whole xlsx"),
        ("a.json", '[{"text": "a"},]', "is not JSON"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "where the rows"),
        ("a.txt", "good\t1\nbad\t0\n", "looks like a table"),
        ("a.csv", "text,label\n,a\n", "'text' of a.csv is empty"),
        ("a.csv", "id,text,label\n1,first\nhalf,pos\n", "two halves of one row"),
        ("a.jsonl", '{"text": "cut \\ud83d"}', "half a character"),
        ("a.jsonl", "", "no rows"),
        ("a.doc", "", "Save it as one of"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(name, content, message):
    with pytest.raises(DistillError, match=message):
        read(written(name, content))


def test_a_missing_file_column_or_split_is_named():
    with pytest.raises(DistillError, match=r"no file 'absent\.csv'"):
        read("absent.csv")
    with pytest.raises(DistillError, match=r"no column 'body'\. Set --text_column to one of 'text', 'label'"):
        read(tiny.write_csv("a.csv", ROWS), text_column="body")
    with pytest.raises(DistillError, match="no train file"):
        read(".")


@pytest.mark.parametrize(
    ("labels", "declared", "teacher", "student", "names", "numbers", "by_position"),
    [
        ("b a", None, None, None, "a b", [1, 0], False),
        ("10 2 -1", None, None, None, "-1 2 10", [2, 1, 0], False),
        ("Yes yes no", None, None, None, "Yes no", [0, 0, 1], False),
        ("a b", "b a c", None, None, "b a c", [1, 0], False),
        ("pos neg", "pos neg", "NEG POS", None, "NEG POS", [1, 0], False),
        ("1.0 1 2", None, None, None, "1 2", [0, 0, 1], False),
        ("1 2.0", None, "1.0 2.0 3.0", None, "1.0 2.0 3.0", [0, 1], False),
        ("1.0 1", None, "1 1.0", None, "1 1.0", [1, 0], False),
        ("1.0 0.0", None, "neg pos", None, "neg pos", [1, 0], True),
        ("caf\u00e9 cafe\u0301 tea", None, None, None, "cafe\u0301 tea", [0, 0, 1], False),
        ("1.0E+00 \uff11 007 7.5", None, "1 007 7.5", None, "1 007 7.5", [0, 0, 1, 2], False),
        ("us US", None, "US us", None, "US us", [1, 0], False),
        ("0 1", None, "neg pos", None, "neg pos", [0, 1], True),
        ("0 1", None, "neg pos", "pos neg", "pos neg", [0, 1], True),
        ("1 2", None, "1 2 3", None, "1 2 3", [0, 1], False),
        ("b a", None, "LABEL_0 LABEL_1", None, "a b", [1, 0], True),
        ("b a", "b a", "LABEL_0 LABEL_1", None, "b a", [0, 1], True),
        ("1", None, "LABEL_0 LABEL_1", None, "LABEL_0 LABEL_1", [1], True),
    ],
)
def test_classes(labels, declared, teacher, student, names, numbers, by_position):
    classes = resolve_classes(
        Counter(labels.split()), *(each and each.split() for each in (declared, teacher, student))
    )
    assert classes.names == names.split()
    assert [classes.numbers[label] for label in labels.split()] == numbers
    assert classes.by_position == by_position


@pytest.mark.parametrize(
    ("labels", "teacher", "message"),
    [
        ("neg meh", "neg pos", "'meh', which the teacher lacks"),
        ("1 2", "neg pos", "'2', which the teacher lacks"),
        ("a b c", "LABEL_0 LABEL_1", "2 unnamed classes, but the data has 3"),
        ("a", None, "two or more classes"),
    ],
)
def test_labels_that_do_not_fit_are_refused(labels, teacher, message):
    with pytest.raises(DistillError, match=message):
        resolve_classes(Counter(labels.split()), None, teacher and teacher.split(), None)


def test_declared_names_give_the_order_of_a_placeholder_teacher_whatever_the_students():
    classes = resolve_classes(Counter("ab"), ["a", "b"], ["LABEL_0", "LABEL_1"], ["b", "a"])
    assert (classes.names, classes.of_teacher) == (["b", "a"], ["a", "b"])


def test_a_label_that_no_training_row_has_makes_no_class():
    with pytest.raises(DistillError, match="'-1', which the training split lacks"):
        resolve_classes(Counter(["0", "1", "-1"]), None, None, None, in_training=Counter("01"))


def test_a_wrong_order_is_told_from_a_weak_teacher():
    random = np.random.default_rng(0)
    gold = random.integers(3, size=300)
    check_positions(random.integers(3, size=300), gold, ["a", "b", "c"])
    with pytest.raises(DistillError, match="if its outputs mean 'c', 'a', 'b', it gets 100%"):
        check_positions((gold + 1) % 3, gold, ["a", "b", "c"])


NAMES = [*tiny.CLASSES, "rare"]


def split(**given):
    numbered = {
        name: [(text, NAMES.index(label) if label else None) for text, label in rows] for name, rows in given.items()
    }
    folder = Path(tempfile.mkdtemp(dir="."))
    return complete_splits({name: Rows.write(rows, folder) for name, rows in numbered.items()})


def test_a_test_split_without_labels_gives_way_to_the_only_split_that_has_some():
    texts = [(text, None) for text, _ in tiny.reviews(300)]
    splits = split(train=texts, validation=[("a", "good"), ("b", "bad")], test=[("c", None)])
    assert splits.test.inputs() == ["a", "b"]


def test_automatic_splits_keep_duplicates_together_and_rare_classes_in_training():
    rows = tiny.reviews(1000)
    splits = split(
        train=rows + [(f" {text.upper()}", None) for text, _ in rows] + [(f"odd {n}", "rare") for n in range(4)]
    )
    parts = splits.train, splits.validation, splits.test
    train, validation, test = ({text.strip().lower() for text in part.inputs()} for part in parts)
    assert len(train) + len(validation) + len(test) == len(train | validation | test) == 1004
    assert 70 < len(validation) < 130
    assert 70 < len(test) < 130
    assert sum(splits.train.labels == NAMES.index("rare")) == 4
    assert splits.test_is_automatic


def test_a_given_validation_split_becomes_the_test_set_when_the_test_labels_are_hidden():
    unseen = tiny.reviews(10, seed=1)
    splits = split(train=tiny.reviews(100), validation=unseen, test=[("hidden", None)])
    assert listed(splits.test, NAMES) == unseen
    assert (len(splits.train) + len(splits.validation), splits.test_is_automatic) == (100, False)


def test_too_few_rows_are_refused():
    with pytest.raises(DistillError, match="leave none for the"):
        split(train=tiny.reviews(4))


def test_metrics_equal_those_of_scikit_learn():
    random = np.random.default_rng(0)
    logits, labels = random.normal(size=(200, 6)), random.integers(4, size=200)
    logits[:, 5], labels[:20] = -9, -100
    gold, predicted = labels[20:], logits[20:].argmax(-1)
    expected = {"accuracy": accuracy_score(gold, predicted), "macro_f1": f1_score(gold, predicted, average="macro")}
    given = [None if label < 0 else label for label in labels]
    assert TASKS["text-classification"].score(logits.argmax(-1), given, ()) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("content", "completions"),
    [
        ('prompt,completion\na, b\n"c\nd", e\nf, "g, h"\n', [" b", " e", "g, h"]),
        ("prompt, completion\na, b\n", ["b"]),
    ],
)
def test_a_cell_keeps_its_first_space_unless_that_is_layout(content, completions):
    Path("a.csv").write_text(content)
    assert [row["completion"] for row in read_table(Path("a.csv"), ReadOptions()).rows] == completions


def test_a_table_saved_as_text_is_one_under_a_title_and_with_an_unlabelled_row():
    Path("a.txt").write_text("Reviews\t\ntext\tlabel\ngreat film\tpos\nunsure\t\n")
    assert read("a.txt") == [("great film", "pos"), ("unsure", None)]
    Path("b.txt").write_text("review\tlabel\ngreat film\tpos\nunsure\t\n")
    with pytest.raises(DistillError, match="looks like a table"):
        read("b.txt")


def test_the_label_that_only_the_test_file_has_beats_a_column_that_both_have():
    rows = [(text, "web", label) for text, label in tiny.reviews(8)]
    tiny.write_csv("data/train.csv", [row[:2] for row in rows], header=("text", "source"))
    tiny.write_csv("data/test.csv", rows, header=("text", "source", "label"))
    assert read("data", "test") == tiny.reviews(8)


def test_a_list_of_one_label_is_that_class():
    Path("a.jsonl").write_text('{"text": "great", "label": ["pos"]}\n{"text": "unsure", "label": []}\n')
    assert read("a.jsonl") == [("great", "pos"), ("unsure", None)]

"""Models that mark a text with its language, against the way in which transformers trains and runs them."""

import json
import string
from pathlib import Path

import datasets
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn import functional
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from hf_distill import DistillError, Predictor, distill, export_onnx, make_student
from hf_distill.cli import main
from tests import tiny, writers

START, PAD, END = range(3)
# The tokenizer's class, its model, and two of its codes. Neither is its default source.
FAMILIES = {
    "nllb": ("NllbTokenizer", "m2m_100", ["fra_Latn", "deu_Latn"]),
    "mbart50": ("MBart50Tokenizer", "mbart", ["fr_XX", "de_DE"]),
    "mbart": ("MBartTokenizer", "mbart", ["fr_XX", "de_DE"]),
}
ROWS = [{"prompt": text[:40], "completion": f"{label} it was"} for text, label in tiny.reviews(60)]


def saved(family, folder="teacher"):
    """As a checkpoint comes, with no direction."""
    kind, architecture, _ = FAMILIES[family]
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    by_number, scored = {each: n for n, each in enumerate(pieces)}, [(each, -1.0) for each in pieces]
    core = Tokenizer(models.BPE(by_number, [], unk_token="<unk>") if family == "nllb" else models.Unigram(scored, 3))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    ids = {"bos_token_id": START, "pad_token_id": PAD, "eos_token_id": END}
    ids["decoder_start_token_id"] = None if family == "mbart" else END
    network = writers.teacher(architecture, **writers.ODDITIES["bart"] | ids)
    network.get_input_embeddings().weight.data[4 : len(pieces)] *= 4  # or it would write nothing but codes
    network.save_pretrained(folder)
    core.save(f"{folder}/tokenizer.json")
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    return folder


def tokenizer_of(family):
    source, target = FAMILIES[family][2]
    return AutoTokenizer.from_pretrained("teacher", src_lang=source, tgt_lang=target)


def translated(network, tokenizer, prompt, **options):
    tokens = network.generate(**tokenizer(prompt, return_tensors="pt"), do_sample=False, **options)
    return tokenizer.decode(tokens[0], skip_special_tokens=True)


def written(rows=ROWS, name="rows.jsonl"):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_is_that_of_transformers_own_targets_and_shift(family, fresh):
    teacher, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(saved(family)), tokenizer_of(family)
    student = {"model_init": lambda: make_student("teacher", 2)} if fresh else {"model": make_student(teacher, 2)}
    given = {"teacher_model": "teacher", "processing_class": tokenizer, "temperature": 1.0, "max_steps": 1}
    trainer = tiny.trained(train_dataset=datasets.Dataset.from_list(ROWS[:8]), **student, **given)

    ours, theirs, targets = [], [], []
    for row in ROWS[:8]:
        inputs = tokenizer(row["prompt"], text_target=row["completion"], return_tensors="pt")
        kept = slice(-1 if family == "mbart" else None)  # its code follows the end, where nothing is written
        for found, network in ((ours, make_student(teacher, 2).eval()), (theirs, teacher)):
            found.append(network(**inputs).logits[0, kept].log_softmax(-1))
        targets.append(inputs["labels"][0, kept])
    ours, theirs, targets = map(torch.cat, (ours, theirs, targets))
    soft = functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    assert tiny.logged(trainer, "soft_loss") == pytest.approx([soft.item()], rel=1e-3)
    assert tiny.logged(trainer, "hard_loss") == pytest.approx([functional.nll_loss(ours, targets).item()], rel=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_runs_student_translates_in_its_direction_without_being_told(family):
    flags = ["--teacher", saved(family), "--data", written(), "--max_length", "48", "--threads", "1"]
    short = [
        "--student_layers",
        "2",
        "--max_steps",
        "2",
        "--on_policy",
        "0.5",
        "--max_new_tokens",
        "4",
        "--no_baseline",
    ]
    assert not main(["run", *flags, *short, "--languages", *FAMILIES[family][2], "--output_dir", "run"])

    tokenizer, student = tokenizer_of(family), AutoModelForSeq2SeqLM.from_pretrained("run/student")
    code, prompts = tokenizer.convert_tokens_to_ids(tokenizer.tgt_lang), [row["prompt"] for row in ROWS[:6]]
    told = {"decoder_start_token_id": code} if family == "mbart" else {"forced_bos_token_id": code}
    count = {"max_new_tokens": 12 + (family != "mbart")}  # a forced code is one of them
    expected = [translated(student, tokenizer, each, **told, **count) for each in prompts]
    assert any(expected)
    own = AutoTokenizer.from_pretrained("run/student")
    assert own(prompts)["input_ids"] == tokenizer(prompts)["input_ids"]
    assert [translated(student, own, each, **count) for each in prompts] == expected
    served = Predictor.from_pretrained("run/student", quantized=False)(prompts, max_new_tokens=12)
    assert [each["generated_text"] for each in served] == expected
    assert not main(["report", *flags, "--student", "run/student", "--output_dir", "again"])


def test_stored_labels_teach_the_direction_that_they_were_made_for():
    german = ["--languages", *FAMILIES["nllb"][2]]
    assert not main(["label", "--teacher", saved("nllb"), "--data", written(), "--output", "soft.jsonl", *german])
    options = {"student_layers": 1, "max_steps": 1, "baseline": False, "threads": 1}
    with pytest.raises(DistillError, match="made for other tokens"):
        distill(None, "teacher", "soft.jsonl", "danish", languages=["fra_Latn", "dan_Latn"], **options)
    result = distill(None, "teacher", "soft.jsonl", "german", languages=german[1:], **options)
    assert Predictor.from_pretrained(result.student_dir).settings["languages"] == german[1:]


@pytest.mark.parametrize(
    ("languages", "message"),
    [
        (None, "many languages.*--languages"),
        (["fra_Latn", "de"], "no language 'de'.*'deu_Latn'"),
        (["fra_Latn", "</s>"], "no language '</s>'"),
        (["deu_Latn"], "Give two codes"),
    ],
)
def test_a_direction_that_is_missing_or_unknown_is_refused(languages, message):
    with pytest.raises(DistillError, match=message):
        distill(saved("nllb"), None, written(), "run", student_layers=1, languages=languages)


def test_two_directions_are_refused():
    danish = AutoTokenizer.from_pretrained(saved("nllb"), src_lang="fra_Latn", tgt_lang="dan_Latn")
    sides = {"model": make_student("teacher", 1), "teacher_model": "teacher", "teacher_processing_class": danish}
    with pytest.raises(DistillError, match=r"dan_Latn.*deu_Latn.*one direction"):
        tiny.trainer(train_dataset=datasets.Dataset.from_list(ROWS), processing_class=tokenizer_of("nllb"), **sides)


def test_an_export_needs_a_direction():
    with pytest.raises(DistillError, match="Save its tokenizer with a src_lang"):
        export_onnx(saved("nllb"))


def test_languages_are_refused_for_a_model_without_any():
    with pytest.raises(DistillError, match="Drop --languages"):
        distill(
            writers.save(writers.teacher("t5"), "t5"), None, written(), "run", student_layers=1, languages=["a", "b"]
        )


def test_a_classifier_with_such_a_tokenizer_needs_no_direction():
    tokenizer = AutoTokenizer.from_pretrained(saved("nllb"))
    rows = [{**tokenizer(text[:20]), "labels": tiny.CLASSES.index(label)} for text, label in tiny.reviews(8)]
    sizes = {"vocab_size": len(tokenizer)}
    sides = {"model": tiny.model(**sizes), "teacher_model": tiny.teacher(**sizes), "processing_class": tokenizer}
    assert tiny.logged(tiny.trained(train_dataset=datasets.Dataset.from_list(rows), **sides), "soft_loss")[0] > 0

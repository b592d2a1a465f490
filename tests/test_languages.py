"""Models that mark a text with its language, against the way in which transformers trains and runs them."""

import json
import string
from pathlib import Path

import datasets
import pytest
import torch
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch.nn import functional
from transformers import AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

from hf_distill import DistillError, Predictor, distill, export_onnx, make_student
from hf_distill.cli import main
from hf_distill.deploy import graph
from hf_distill.exchanges import Exchange
from hf_distill.students.adapters import with_lora
from hf_distill.workflows.candidates import all_candidates
from hf_distill.workflows.preparation import prepared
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
    main(["run", *flags, *short, "--languages", *FAMILIES[family][2], "--output_dir", "run"])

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
    main(["report", *flags, "--student", "run/student", "--output_dir", "again"])


def test_stored_labels_teach_the_direction_that_they_were_made_for():
    german = ["--languages", *FAMILIES["nllb"][2]]
    main(["label", "--teacher", saved("nllb"), "--data", written(), "--output", "soft.jsonl", *german])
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


def test_a_checkpoint_as_it_comes_is_exported_and_scored_in_the_given_direction(monkeypatch):
    monkeypatch.setattr(graph, "SINGLE_FILE_BYTES", 0)  # a real one's weights pass 2 GB
    with pytest.raises(DistillError, match="--languages"):
        export_onnx(saved("nllb"))
    main(["export", "teacher", "--languages", "fra_Latn", "dan_Latn"])
    assert Predictor.from_pretrained("teacher").settings["languages"] == ["fra_Latn", "dan_Latn"]
    flags = ["--teacher", "teacher", "--student", "teacher", "--data", written(ROWS[:4])]
    main(["report", *flags, "--languages", *FAMILIES["nllb"][2], "--output_dir", "report"])

    network, losses = AutoModelForSeq2SeqLM.from_pretrained("teacher"), []
    for row in ROWS[:4]:
        inputs = tokenizer_of("nllb")(row["prompt"], text_target=row["completion"], return_tensors="pt")
        losses += functional.cross_entropy(network(**inputs).logits[0], inputs["labels"][0], reduction="none")[1:]
    teacher, _, int8 = (each["metrics"] for each in json.loads(Path("report/report.json").read_text())["models"])
    assert teacher["perplexity"] == pytest.approx(torch.stack(losses).mean().exp().item(), rel=1e-3)
    assert int8["perplexity"] == pytest.approx(teacher["perplexity"], rel=0.2)


def test_a_teacher_is_fine_tuned_again_for_another_direction():
    teacher, options = saved("nllb"), {"student_layers": 1, "teacher_epochs": 1, "max_steps": 1, "max_length": 48}
    options |= {"baseline": False, "overwrite": True, "threads": 1}
    for target in ("dan_Latn", "deu_Latn"):
        result = distill(teacher, None, written(), "run", languages=["fra_Latn", target], **options)
        assert AutoTokenizer.from_pretrained(result.teacher_dir).tgt_lang == target
    assert "translates fra_Latn into deu_Latn" in (result.student_dir / "README.md").read_text()


def test_a_budgets_small_models_get_the_direction():
    given = {"teacher": saved("nllb"), "small_models": [saved("nllb", "small")], "languages": FAMILIES["nllb"][2]}
    with prepared(given | {"data": written(), "output_dir": "run", "max_drop": 1}) as (run, job):
        sources = [each.source for each in all_candidates(run, job) if each.source]
    assert {each.processor.tgt_lang for each in sources} == {"deu_Latn"}


def test_a_student_of_another_family_keeps_its_own_codes():
    given = {"teacher": saved("nllb"), "student": saved("mbart50", "small"), "languages": FAMILIES["nllb"][2]}
    given |= {"data": written(), "output_dir": "run"}
    with pytest.raises(DistillError, match=r"no language 'fra_Latn'.*'fr_XX'.*Save it"), prepared(given):
        pass
    AutoTokenizer.from_pretrained("small", src_lang="fr_XX", tgt_lang="de_DE").save_pretrained("small")
    with prepared(given) as (_, job):
        assert [each.processor.tgt_lang for each in (job.teacher, job.student)] == ["deu_Latn", "de_DE"]


def test_a_tokenizer_that_is_stored_for_sentencepiece_alone_is_served():
    Path(saved("mbart50"), "tokenizer.json").unlink()
    texts = (text for row in ROWS for text in row.values())
    SentencePieceTrainer.train(
        sentence_iterator=texts, model_prefix="teacher/sentencepiece.bpe", vocab_size=50, minloglevel=2
    )
    served = Predictor.from_pretrained(export_onnx("teacher", languages=FAMILIES["mbart50"][2]))
    pieces = SentencePieceProcessor("teacher/sentencepiece.bpe.model").encode("the film was dull")
    # mBART puts one more special token before the pieces.
    assert served.decoder.feeder.prompt(Exchange("the film was dull"))[1:] == [*(each + 1 for each in pieces), END]


def test_languages_are_refused_for_a_model_without_any():
    with pytest.raises(DistillError, match="Drop --languages"):
        distill(
            writers.save(writers.teacher("t5"), "t5"), None, written(), "run", student_layers=1, languages=["a", "b"]
        )


def test_a_classifier_with_such_a_tokenizer_needs_no_direction():
    tokenizer = AutoTokenizer.from_pretrained(saved("mbart50"))
    rows = [{**tokenizer(text[:20]), "labels": tiny.CLASSES.index(label)} for text, label in tiny.reviews(8)]
    teacher, student = (AutoModelForSequenceClassification.from_pretrained("teacher", num_labels=3) for _ in range(2))
    teacher.save_pretrained("classifier")
    sides = {"model": with_lora(student, 2), "teacher_model": "classifier", "processing_class": tokenizer}
    assert tiny.logged(tiny.trained(train_dataset=datasets.Dataset.from_list(rows), **sides), "soft_loss")[0] > 0

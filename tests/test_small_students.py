"""Narrowed students, trimmed vocabularies and the bag of n-grams."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedTokenizerFast

from hf_distill import DistillError, Predictor, export_onnx, make_student, trim_vocabulary
from hf_distill.models import fingerprint
from hf_distill.ngrams import ALONE, FIRST, PRIME, SECOND
from hf_distill.students import linear
from hf_distill.students.checkpoints import ENGLISH, MULTILINGUAL, small_models_for
from tests import tiny

TEXTS = [text for text, _ in tiny.reviews(96, seed=3)]
NARROWABLE = ["bert", "roberta", "xlm-roberta", "distilbert", "electra"]


def batch(texts=TEXTS, tokenizer=None):
    encoded = (tokenizer or tiny.tokenizer())(texts, padding=True, return_tensors="pt")
    return {name: encoded[name] for name in ("input_ids", "attention_mask")}


@pytest.mark.parametrize("architecture", NARROWABLE)
def test_a_narrow_student_is_a_stock_model_and_the_teacher_is_untouched(architecture):
    teacher = tiny.teacher(architecture)
    before = fingerprint(teacher)

    make_student(teacher, 2, hidden_size=12, intermediate_size=20).save_pretrained("narrow")

    loaded, report = AutoModelForSequenceClassification.from_pretrained("narrow", output_loading_info=True)
    config = loaded.config
    assert (config.num_hidden_layers, config.hidden_size, config.num_attention_heads) == (2, 12, 1)
    assert any(each.shape == (20, 12) for each in loaded.parameters())
    assert not report["missing_keys"]
    assert loaded(**batch()).logits.isfinite().all()
    assert fingerprint(teacher) == before


@pytest.mark.parametrize("architecture", NARROWABLE)
def test_dropping_units_that_never_vary_changes_nothing(architecture):
    teacher = tiny.teacher(architecture).eval()
    for name, layer in teacher.named_modules():
        if name.endswith(("intermediate.dense", "lin1")):
            layer.weight.data[::2], layer.bias.data[::2] = 0, 1.5

    student = make_student(teacher, intermediate_size=24, sample=batch())

    assert torch.allclose(student(**batch()).logits, teacher(**batch()).logits, atol=1e-4)


def test_a_projected_student_starts_with_its_teachers_answers(trained_teacher):
    teacher = AutoModelForSequenceClassification.from_pretrained(trained_teacher)
    unseen = batch([text for text, _ in tiny.reviews(150, seed=4)])
    student = make_student(teacher, hidden_size=8, sample=batch())
    random_start = type(student)(student.config).eval()

    def agreement(model):
        return (model(**unseen).logits.argmax(1) == teacher(**unseen).logits.argmax(1)).float().mean()

    assert agreement(student) > 0.7
    assert agreement(random_start) < 0.5


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        ("bert", {"hidden_size": 48}, "hidden_size is 48, and the model's own is 24"),
        ("bert", {"hidden_size": 9, "num_heads": 2}, "cannot be divided among 2 heads"),
        ("bert", {"intermediate_size": 0}, "intermediate_size is 0"),
        ("modernbert", {"hidden_size": 12}, "cannot be narrowed"),
    ],
)
def test_an_impossible_width_is_refused(architecture, options, message):
    with pytest.raises(DistillError, match=message):
        make_student(tiny.teacher(architecture), 2, **options)


CORPUS = ["the naïve cat sat quietly", "zebras jump over foxes", "猫 坐在 垫子上", "quick brown dogs bark"] * 20


def trained_tokenizer(kind):
    special = ["<s>", "<pad>", "</s>", "<unk>"]
    options = {"vocab_size": 330 if kind == "BPE" else 120, "special_tokens": special, "show_progress": False}
    model, splitter, trainer = {
        "WordPiece": lambda: (
            models.WordPiece(unk_token="<unk>"),
            pre_tokenizers.Whitespace(),
            trainers.WordPieceTrainer(**options),
        ),
        "Unigram": lambda: (
            models.Unigram(),
            pre_tokenizers.Metaspace(),
            trainers.UnigramTrainer(unk_token="<unk>", **options),
        ),
        "BPE": lambda: (
            models.BPE(),
            pre_tokenizers.ByteLevel(),
            trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options),
        ),
    }[kind]()
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = splitter
    tokenizer.train_from_iterator([*CORPUS, *(word for text in CORPUS for word in text.split())], trainer)
    tokenizer.add_special_tokens(["<end>"])  # last, so that trimming moves it
    tokenizer.post_processor = processors.RobertaProcessing(("<end>", tokenizer.token_to_id("<end>")), ("<s>", 0))
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        unk_token="<unk>",
        model_input_names=["input_ids", "attention_mask"],
    )


@pytest.mark.parametrize("kind", ["WordPiece", "Unigram", "BPE"])
def test_trimming_keeps_the_answers_and_spells_every_other_word(kind):
    tokenizer = trained_tokenizer(kind)
    model = tiny.model("roberta", vocab_size=len(tokenizer), pad_token_id=1).eval()

    smaller, own = trim_vocabulary(model, tokenizer, CORPUS[:1])
    tiny.save(smaller, "trimmed", own)
    smaller, own = (each.from_pretrained("trimmed") for each in (AutoModelForSequenceClassification, AutoTokenizer))

    assert smaller.config.vocab_size == len(own) < len(tokenizer) == model.config.vocab_size
    assert own.tokenize(CORPUS[0]) == tokenizer.tokenize(CORPUS[0])
    assert torch.equal(smaller(**batch(CORPUS[:1], own)).logits, model(**batch(CORPUS[:1], tokenizer)).logits)
    assert own.unk_token_id not in batch(CORPUS[:4], own)["input_ids"]


def test_a_letter_that_only_longer_tokens_hold_gets_a_token():
    tokenizer = tiny.tokenizer((*tiny.VOCABULARY, "straße", "##ße"))
    model = tiny.model(vocab_size=len(tokenizer))

    _, own = trim_vocabulary(model, tokenizer, ["the film"])

    assert own.tokenize("straße") == ["s", "##t", "##r", "##a", "##ß", "##e"]


def test_a_trimmed_table_keeps_its_scale():
    model, tokenizer = tiny.model("gemma3_text", head_dim=8, num_key_value_heads=1).eval(), tiny.tokenizer()
    smaller, own = trim_vocabulary(model, tokenizer, ["a great film"])
    ours, theirs = (torch.tensor([each.encode("a great film")]) for each in (own, tokenizer))
    assert not ours.equal(theirs)
    torch.testing.assert_close(smaller(ours).logits, model(theirs).logits)


def test_a_trimmed_student_is_served_with_its_own_tokens(trained_teacher):
    teacher = AutoModelForSequenceClassification.from_pretrained(trained_teacher)
    smaller, tokenizer = trim_vocabulary(teacher, tiny.tokenizer(), ["a great film"])
    (answer,) = Predictor.from_pretrained(export_onnx(tiny.save(smaller, "trimmed", tokenizer)), False)(
        ["a great film"]
    )
    assert answer["score"] == pytest.approx(teacher(**batch(["a great film"])).logits.softmax(1).max().item(), abs=1e-4)


def random_ngrams():
    student = linear.ngram_student(tiny.CLASSES, rows=100)
    torch.manual_seed(0)
    student.table.weight.data.normal_()
    return student


def test_ngrams_sum_the_rows_of_their_hashes():
    student, ids = random_ngrams(), [7, 9, 30]
    hashes = [8 * ALONE, 10 * ALONE, 31 * ALONE, 8 * SECOND, 8 * FIRST + 10 * SECOND, 10 * FIRST + 31 * SECOND]
    expected = student.table.weight[[each % PRIME % 3200 for each in hashes]].sum(0) / 3**0.5
    assert torch.allclose(student(torch.tensor([ids])).logits[0], expected, atol=1e-5)


@pytest.mark.parametrize("side", ["right", "left"])
def test_padding_never_changes_the_served_ngrams(side):
    student = random_ngrams()
    predictor = Predictor.from_pretrained(export_onnx(tiny.save(student, "bag", tiny.tokenizer(padding_side=side))))
    feeder = predictor.decoder.feeder

    together = predictor.decoder.on_session(predictor.session, feeder.feed(feeder.encode(TEXTS)))[0]

    assert np.allclose(together, predictor.outputs(TEXTS, batch_size=1), atol=1e-5)
    assert np.allclose(together, student(**batch()).logits.detach(), atol=0.05)


def test_the_fit_equals_logistic_regression(monkeypatch):
    monkeypatch.setattr(linear, "PENALTIES", [0.5] * 4)
    student, labels = linear.ngram_student(tiny.CLASSES, 20), torch.arange(len(TEXTS)) % 3
    counts = linear._Counts(student, [batch()])
    counts.weigh(linear.PAIR_WEIGHTS[-1])
    features = counts.times(torch.eye(len(counts.buckets))).double()
    reference = LogisticRegression(alpha=0.5, tol=1e-8, max_iter=1000).fit(features, labels)

    linear.fit_ngrams(student, [batch()], lambda logits: torch.nn.functional.cross_entropy(logits, labels), lambda: 0)

    assert np.allclose(student(**batch()).logits.softmax(1).detach(), reference.predict_proba(features), atol=2e-3)


def test_a_fit_of_many_rows_converges_within_its_steps(monkeypatch):
    monkeypatch.setattr(linear, "PENALTIES", [0.03])
    monkeypatch.setattr(linear, "PAIR_WEIGHTS", [1.0])
    ids = torch.randint(300, (20_000, 6), generator=torch.Generator().manual_seed(0))
    rows, labels = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, ids[:, 0] % 7 // 3
    losses = []
    for steps in (linear.STEPS_FOR_EACH_PENALTY, 200):
        monkeypatch.setattr(linear, "STEPS_FOR_EACH_PENALTY", steps)
        student = linear.ngram_student(tiny.CLASSES, len(ids))
        linear.fit_ngrams(student, [rows], lambda logits: torch.nn.functional.cross_entropy(logits, labels), lambda: 0)
        losses.append(torch.nn.functional.cross_entropy(student(**rows).logits, labels).item())
    assert losses[0] == pytest.approx(losses[1], rel=0.1)


@pytest.mark.parametrize(("right", "sure"), [(800, 0.8), (1000, 0.999)])
def test_calibrated_ngrams_are_as_sure_as_they_are_right(right, sure):
    student = linear.ngram_student(["no", "yes"], rows=10)
    student.bias.data, student.table.weight.data[:, 1] = torch.tensor([0, 0.1]), 0.1
    one_token = torch.tensor([[7]])  # which has two rows of the table

    linear.calibrate_ngrams(student, [np.float32([0, 0.3])] * 1000, [1] * right + [0] * (1000 - right))

    assert sure - 0.01 < student(one_token).logits.softmax(1)[0, 1] < min(sure + 0.01, 0.9998)


@pytest.mark.parametrize(
    ("text", "model"),
    [
        ("How can I top up my card from the app?", ENGLISH),
        ("Ein Mann in einem blauen Hemd steht an der Leiter", MULTILINGUAL),
        ("NBA总决赛第三场今晚开打", MULTILINGUAL),
    ],
)
def test_the_small_model_suits_the_language(text, model):
    assert small_models_for([text]) == [model]


def test_a_padding_token_at_the_end_does_not_keep_the_whole_vocabulary():
    tokenizer = tiny.tokenizer((*tiny.VOCABULARY[1:], "[PAD]"))
    model = tiny.model("modernbert", pad_token_id=tokenizer.pad_token_id)
    smaller, own = trim_vocabulary(model, tokenizer, ["the film"])
    assert "superb" not in own.get_vocab()
    assert smaller.config.pad_token_id == smaller.get_input_embeddings().padding_idx == own.pad_token_id

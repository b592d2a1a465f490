from pathlib import Path

import accelerate
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from hf_distill import DistillError
from hf_distill.features.alignment import Tokenized, align_tokens
from hf_distill.models import load_tokenizer
from tests import tiny


def seen_by_the_loss(trainer):
    return trainer.run_models(trainer.model, tiny.first_batch(trainer), mapped=True, hidden_states=True).teacher


def run_alone(teacher, tokenizer, data, **options):
    texts = [data[column][:8] for column in ("text", "second") if column in data.column_names]
    return teacher.eval()(**tokenizer(*texts, padding=True, return_tensors="pt"), **options)


def swapped_tokenizer():
    vocabulary = list(tiny.VOCABULARY)
    vocabulary[5], vocabulary[6] = vocabulary[6], vocabulary[5]
    return tiny.tokenizer(tuple(vocabulary))


def test_the_teacher_is_frozen_and_without_dropout():
    teacher = tiny.teacher(dropout=0.5)
    trainer = tiny.trainer(teacher_model=teacher, teacher_cache="off", num_train_epochs=2)
    teacher.train()
    trainer.train()
    assert tiny.distance(trainer, tiny.trained(num_train_epochs=2)) < 1e-6
    for now, before in zip(teacher.parameters(), tiny.teacher().parameters(), strict=True):
        assert torch.equal(now, before)
        assert not now.requires_grad


def test_classes_are_matched_by_name():
    order = [2, 0, 1]
    permuted = tiny.teacher(classes=[tiny.CLASSES[index].upper() for index in order])
    permuted.classifier.weight.data = permuted.classifier.weight.data[order]
    assert tiny.loss(tiny.trainer(teacher_model=permuted)) == pytest.approx(tiny.loss(tiny.trainer()), abs=1e-6)


def test_an_offloaded_teacher_is_refused():
    with pytest.raises(DistillError, match="offloaded"):
        tiny.trainer(teacher_model=accelerate.cpu_offload(tiny.teacher(), "cpu"))


def test_placeholders_match_by_position():
    assert tiny.loss(tiny.trainer(teacher_model=tiny.teacher(classes=3))) == tiny.loss(tiny.trainer())


@pytest.mark.parametrize("classes", [["bad", "fine", "splendid"], ["bad", "good"], 4])
def test_other_classes_are_refused(classes):
    with pytest.raises(DistillError, match="Classes are matched by name"):
        tiny.trainer(teacher_model=tiny.teacher(classes=classes))


@pytest.mark.parametrize("architecture", ["bert", "roberta", "modernbert"])
def test_a_checkpoint_without_its_head_is_refused_until_it_is_fine_tuned(architecture):
    folder = tiny.save(tiny.model(architecture).base_model, "body")
    loaded = AutoModelForSequenceClassification.from_pretrained(folder)
    for teacher in (folder, loaded):
        with pytest.raises(DistillError, match=r"checkpoint lacks .* predictions are random"):
            tiny.trainer(teacher_model=teacher)
    tiny.trained(model=loaded, teacher_model=None)
    assert tiny.loss(tiny.trainer(teacher_model=loaded)) > 0


def test_a_new_last_layer_on_a_trained_head_is_refused():
    trained = tiny.trained(model=tiny.model("distilbert"), teacher_model=None).model
    options = {"num_labels": 4, "ignore_mismatched_sizes": True}
    resized = AutoModelForSequenceClassification.from_pretrained(tiny.save(trained, "three"), **options)
    with pytest.raises(DistillError, match="predictions are random"):
        tiny.trainer(model=tiny.model(classes=4), teacher_model=resized)


def test_a_headless_teacher_from_another_cache_is_refused(hub, trained_teacher):
    hub.host("tester/body", tiny.save(AutoModel.from_pretrained(trained_teacher), "body"))
    teacher = AutoModelForSequenceClassification.from_pretrained("tester/body", cache_dir="cache", num_labels=3)
    with pytest.raises(DistillError, match="predictions are random"):
        tiny.trainer(teacher_model=teacher)


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_no_tokenizer_is_made_up_for_a_model_that_was_stored_without_one(architecture):
    tiny.model(architecture).save_pretrained("bare")
    assert load_tokenizer("bare") is None


def test_a_teacher_stored_without_a_tokenizer_reads_the_students_ids(hub):
    tiny.teacher().save_pretrained("bare")
    hub.host("tester/bare", Path("bare"))
    for teacher in ("bare", "tester/bare"):
        assert tiny.loss(tiny.trainer(teacher_model=teacher)) == pytest.approx(tiny.loss(tiny.trainer()), abs=1e-6)


def test_a_head_of_another_size_is_refused_and_a_model_built_from_a_stored_config_is_not():
    folder = tiny.save(tiny.model(classes=2), "binary")
    resized = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=3, ignore_mismatched_sizes=True)
    with pytest.raises(DistillError, match=r"lacks 'classifier\.bias', 'classifier\.weight'"):
        tiny.trainer(teacher_model=resized)
    config = AutoConfig.from_pretrained(tiny.save(tiny.model().base_model, "body"))
    assert tiny.loss(tiny.trainer(teacher_model=AutoModelForSequenceClassification.from_config(config))) > 0


def test_a_teacher_that_is_the_student_is_refused():
    model = tiny.model()
    with pytest.raises(DistillError, match="shares parameters"):
        tiny.trainer(model=model, teacher_model=model)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_a_non_finite_teacher_is_reported():
    teacher = tiny.teacher()
    teacher.classifier.bias.data[0] = float("nan")
    with pytest.raises(DistillError, match="teacher's 'logits' are not finite"):
        tiny.trained(teacher_model=teacher)


@pytest.mark.parametrize("pairs", [False, True])
@pytest.mark.parametrize("as_list", [False, True])
def test_a_teacher_with_another_tokenizer_reads_the_text_through_its_own(pairs, as_list):
    data = tiny.dataset(pairs=pairs).add_column("source", ["web"] * 16)
    folder = tiny.save(tiny.teacher(), "teacher", swapped_tokenizer())
    trainer = tiny.trainer(teacher_model=folder, train_dataset=list(data) if as_list else data)
    expected = run_alone(tiny.teacher(), swapped_tokenizer(), data).logits
    torch.testing.assert_close(seen_by_the_loss(trainer).logits, expected)
    assert not torch.allclose(expected, run_alone(tiny.teacher(), tiny.tokenizer(), data).logits, atol=1e-2)
    trainer.train()
    trainer.save_model("student")
    assert Tokenizer.from_file("student/tokenizer.json").truncation is None
    assert trainer.evaluate(data.remove_columns("text"))["eval_loss"] > 0


def test_a_collator_that_tokenizes_works_beside_another_tokenizer():
    def collate(rows):
        batch = tiny.tokenizer()([row["text"] for row in rows], padding=True, return_tensors="pt")
        return {**batch, "labels": torch.tensor([row["labels"] for row in rows])}

    shared = {"teacher_processing_class": swapped_tokenizer(), "hidden_weight": 1}
    raw = {"train_dataset": tiny.dataset().select_columns(["text", "labels"]), "data_collator": collate}
    assert tiny.distance(tiny.trained(text_column="text", **raw, **shared), tiny.trained(**shared)) < 1e-6


def test_naming_one_column_of_a_pair_is_refused():
    with pytest.raises(DistillError, match="Set text_pair_column too"):
        tiny.trainer(train_dataset=tiny.dataset(pairs=True), text_column="text")


def test_a_tokenizer_that_differs_only_in_case_is_another_tokenizer():
    cased = tiny.tokenizer(do_lower_case=False)
    data = tiny.dataset().map(lambda row: {"text": row["text"].replace("film", "FILM")})
    trainer = tiny.trainer(teacher_processing_class=cased, train_dataset=data)
    torch.testing.assert_close(seen_by_the_loss(trainer).logits, run_alone(tiny.teacher(), cased, data).logits)


def test_another_tokenizer_without_the_text_is_refused():
    with pytest.raises(DistillError, match="Keep the text columns"):
        tiny.trainer(teacher_processing_class=swapped_tokenizer(), train_dataset=tiny.dataset().remove_columns("text"))


def test_another_vocabulary_without_its_tokenizer_is_refused():
    with pytest.raises(DistillError, match="teacher_processing_class"):
        tiny.trainer(teacher_model=tiny.teacher(vocab_size=200))


@pytest.mark.parametrize("data_has", ["segment ids", "texts", "neither"])
def test_a_bert_teacher_keeps_its_segment_ids_beside_a_distilbert_student(data_has):
    tokenizer = tiny.tokenizer() if data_has == "segment ids" else tiny.tokenizer(kind="DistilBert")
    data = tiny.dataset(pairs=True, using=tokenizer)
    trainer = tiny.trained(
        model=tiny.model("distilbert"),
        processing_class=tokenizer,
        teacher_processing_class=tiny.tokenizer(),
        train_dataset=data if data_has == "texts" else data.remove_columns(["text", "second"]),
    )
    torch.testing.assert_close(
        seen_by_the_loss(trainer).logits, run_alone(tiny.teacher(), tiny.tokenizer(), data).logits
    )


def spelling_tokenizer():
    """Has no token for "film", and spells it in four."""
    return tiny.tokenizer(tuple("unused" if token == "film" else token for token in tiny.VOCABULARY))


def test_tokens_are_aligned_by_the_characters_that_they_cover():
    encodings = (each("the film", "it").encodings[0] for each in (tiny.tokenizer(), spelling_tokenizer()))
    whole, spelt = (Tokenized(["the film", "it"], each.offsets, each.sequence_ids, each.tokens) for each in encodings)
    # [CLS] the film [SEP] it [SEP]   against   [CLS] the f ##i ##l ##m [SEP] it [SEP]
    assert align_tokens(whole, spelt).tolist() == [[0, 1, 2, -1, 7, 8], [0, 1, 5, -1, 7, 8]]
    assert align_tokens(spelt, whole).tolist() == [[0, 1, 2, 2, 2, 2, -1, 4, 5]] * 2


def test_hidden_states_of_another_tokenizer_are_compared_on_aligned_tokens():
    text = "film was great"
    data = [{"text": text, **tiny.tokenizer()(text), "label": 2}]
    teacher, student = tiny.teacher(width=16), tiny.model()
    theirs = teacher(**spelling_tokenizer()(text, return_tensors="pt"), output_hidden_states=True).hidden_states[4]
    ours = student(**tiny.tokenizer()(text, return_tensors="pt"), output_hidden_states=True).hidden_states[2]
    expected = (ours - theirs[:, [0, 1, 5, 6, 7]]).square().mean().item()
    trainer = tiny.trained(
        teacher_model=teacher,
        teacher_processing_class=spelling_tokenizer(),
        train_dataset=data,
        hidden_weight=1,
        layer_map=[(2, 4)],
    )
    assert tiny.logged(trainer, "hidden_loss") == pytest.approx([expected], rel=1e-5)


def test_several_teachers_are_a_weighted_mean():
    def other():
        return tiny.teacher("distilbert", layers=3, width=8, seed=2)

    def loss(teachers, weights=None, **options):
        return tiny.loss(tiny.trainer(teacher_model=teachers, teacher_weights=weights, **options))

    assert loss([tiny.teacher(), tiny.teacher()]) == pytest.approx(loss(tiny.teacher()), abs=1e-5)
    first_only = loss([tiny.teacher(), other()], [1, 0], hidden_weight=1)
    assert first_only == pytest.approx(loss(tiny.teacher(), hidden_weight=1), abs=1e-5)

    trainer = tiny.trainer(teacher_model=[tiny.teacher(), other()], teacher_weights=[3, 1], hidden_weight=1)
    tokenizer = tiny.tokenizer(kind="DistilBert")
    first, second = (
        (run_alone(t, tokenizer, tiny.dataset()).logits / 4).softmax(-1) for t in (tiny.teacher(), other())
    )
    torch.testing.assert_close((seen_by_the_loss(trainer).logits / 4).softmax(-1), 0.75 * first + 0.25 * second)
    assert [project.out_features for project in trainer.projectors.maps] == [24, 24, 8, 8]


def test_weights_must_match_the_teachers():
    with pytest.raises(DistillError, match="for 1 teacher"):
        tiny.trainer(teacher_weights=[1, 2])

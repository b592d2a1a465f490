"""Each task's own terms, against the stock model's loss or a formula written out."""

import copy

import pytest
import torch
from torch.nn import functional
from transformers import DataCollatorForLanguageModeling

from hf_distill import DistillError
from hf_distill.training.setup import choose_task
from tests import every_task, tiny


def kl(student, teacher, temperature=4):
    p, q = (teacher / temperature).softmax(-1), (student / temperature).softmax(-1)
    return temperature**2 * (p * (p / q).log()).sum(-1)


def each_row(trainer, *names):
    """Both models' outputs for each example, run alone so that there is no padding."""
    for example in trainer.train_dataset:
        inputs = {name: torch.tensor(example[name]) for name in ("input_ids", "token_type_ids", "attention_mask")}
        inputs = {name: torch.atleast_2d(value) for name, value in inputs.items()}
        yield (
            example,
            *(torch.cat([model(**inputs)[name] for name in names]) for model in (trainer.model, trainer.teacher_model)),
        )


def test_tags_are_compared_at_every_real_token_and_in_the_students_order():
    teacher = every_task.teacher("token-classification")
    trainer = every_task.trainer("token-classification", 8, alpha=1, teacher_model=copy.deepcopy(teacher))
    expected = torch.cat([kl(ours[0], theirs[0]) for _, ours, theirs in each_row(trainer, "logits")]).mean().item()
    teacher.classifier.weight.data, teacher.classifier.bias.data = (
        each.flip(0) for each in teacher.classifier.parameters()
    )
    teacher.config.id2label = dict(enumerate(every_task.TAGS[::-1]))
    reordered = every_task.trainer("token-classification", 8, alpha=1, teacher_model=teacher)
    assert [tiny.loss(trainer), tiny.loss(reordered)] == pytest.approx([expected] * 2, rel=1e-4)


def test_labels_that_number_the_tags_as_the_teacher_does_not_are_refused():
    teacher, rows = every_task.teacher("token-classification").eval(), []
    for row in every_task.dataset("token-classification"):
        answers = teacher(torch.tensor([row["input_ids"]])).logits[0].argmax(-1)
        rows.append({"input_ids": row["input_ids"], "labels": answers.tolist()})
    every_task.trained("token-classification", train_dataset=rows)
    moved = [row | {"labels": [(label + 1) % 5 for label in row["labels"]]} for row in rows]
    with pytest.raises(DistillError, match=r"number the tags otherwise than the student does: .*B-BAD as 2"):
        every_task.trained("token-classification", train_dataset=moved)


@pytest.mark.parametrize("task", [name for name in every_task.NAMES if name not in ("masked-lm", *every_task.WRITERS)])
def test_for_a_plain_module_without_a_teacher_the_example_decides_the_task(task):
    assert choose_task(None, every_task.BiLSTM(), [], [every_task.dataset(task)[1]]).name == task


def test_a_pretrained_checkpoint_with_tags_is_no_masked_lm():
    folder = str(every_task.saved_teacher("masked-lm"))
    for task in ("token-classification", "masked-lm", "text-classification"):
        assert choose_task(None, folder, [], [every_task.dataset(task)[1]]).name == task


def test_a_squeezed_score_is_a_score_and_too_few_outputs_are_refused():
    plain, squeezed = every_task.BiLSTM(1), every_task.BiLSTM(1)
    squeezed.head.register_forward_hook(lambda _module, _inputs, scores: scores.squeeze(-1))
    assert tiny.distance(*(every_task.trained("regression", model=each) for each in (plain, squeezed))) == 0
    with pytest.raises(DistillError, match=r"logits has shape \(16, 1\), and the teacher's \(16, 3\)"):
        tiny.trained(model=every_task.BiLSTM(1))


def test_an_embedders_new_layer_joins_the_users_optimizer_and_its_loss_needs_no_labels():
    student, rows = every_task.model("embeddings"), every_task.dataset("embeddings").remove_columns("labels")
    optimizers = torch.optim.SGD(student.parameters(), 0.01), None
    trainer = every_task.trainer("embeddings", model=student, train_dataset=rows, optimizers=optimizers)
    before, loss = student.sentence_head.dense[0].weight.clone(), trainer.evaluate(rows)["eval_loss"]
    trainer.train()
    assert not torch.equal(before, student.sentence_head.dense[0].weight)
    assert loss == pytest.approx(tiny.logged(trainer, "soft_loss")[0], rel=1e-4)


def test_starts_and_ends_are_chosen_among_real_tokens_alone():
    soft, hard = (every_task.trainer("question-answering", 8, alpha=alpha) for alpha in (1, 0))
    rows = list(each_row(soft, "start_logits", "end_logits"))
    assert tiny.loss(soft) == pytest.approx(
        torch.stack([kl(ours, theirs) for _, ours, theirs in rows]).mean().item(), rel=1e-4
    )
    gold = [
        (ours, [row["start_positions"], row["end_positions"]]) for row, ours, _ in rows if row["start_positions"] >= 0
    ]
    losses = [functional.cross_entropy(ours, torch.tensor(positions)) for ours, positions in gold]
    assert tiny.loss(hard) == pytest.approx(torch.stack(losses).mean().item(), rel=1e-4)


def test_regression_is_a_squared_error_and_the_saved_config_says_so():
    student, teacher = every_task.model("regression"), every_task.teacher("regression")
    for model, value in ((student, 1), (teacher, 3)):
        model.classifier.weight.data.zero_(), model.classifier.bias.data.fill_(value)
    rows = tiny.dataset(3).remove_columns("labels").add_column("labels", [4.0, -100.0, float("nan")])
    trainer = every_task.trained("regression", model=student, teacher_model=teacher, train_dataset=rows)
    assert (tiny.logged(trainer, "soft_loss"), tiny.logged(trainer, "hard_loss")) == ([4], [9])
    trainer.save_model("saved")
    assert type(student).from_pretrained("saved").config.problem_type == "regression"


def test_each_label_is_a_choice_of_its_own():
    soft = every_task.trainer("multi-label", 8, alpha=1)
    _, ours, theirs = zip(*each_row(soft, "logits"))
    q, p = (torch.cat(each).div(4).sigmoid() for each in (ours, theirs))
    assert tiny.loss(soft) == pytest.approx(
        16 * (p * (p / q).log() + (1 - p) * ((1 - p) / (1 - q)).log()).mean().item(), rel=1e-4
    )
    hard = every_task.trainer("multi-label", alpha=0, train_dataset=soft.train_dataset.select([1, 2, 4]))
    assert tiny.loss(hard) == pytest.approx(hard.model(**tiny.first_batch(hard)).loss.item(), rel=1e-5)


def test_a_querys_candidates_are_scored_together_however_many_they_are():
    trainer, terms = every_task.trained("reranking", learning_rate=0.0, losses={"listwise": 1}), []
    for row in trainer.train_dataset:
        inputs = tiny.tokenizer()(
            [row["query"]] * len(row["documents"]), row["documents"], padding=True, return_tensors="pt"
        )
        ours, theirs = (model(**inputs).logits[:, 0] for model in (trainer.model, trainer.teacher_model))
        margins = [(ours[i] - ours[j] - theirs[i] + theirs[j]) ** 2 for i in range(len(ours)) for j in range(i)]
        terms.append(
            [
                sum(margins) / len(margins),
                kl(ours, theirs),
                -ours.log_softmax(0)[0] if row["labels"][0] > 0 else torch.nan,
            ]
        )
    logged = [tiny.logged(trainer, f"{name}_loss")[0] for name in ("soft", "listwise", "hard")]
    assert logged == pytest.approx(torch.tensor(terms).nanmean(0).tolist(), rel=1e-3)
    assert trainer.predict(trainer.train_dataset).predictions.shape == (16, 3)


@pytest.mark.parametrize("architecture", ["bert", "roberta", "distilbert", "modernbert", "deberta-v2"])
def test_the_vocabulary_is_projected_at_masks_alone_and_the_loss_is_the_stock_one(architecture):
    models = {
        "model": every_task.model("masked-lm", architecture=architecture),
        "teacher_model": every_task.teacher("masked-lm"),
    }
    trainer = every_task.trainer(
        "masked-lm", data_collator=DataCollatorForLanguageModeling(tiny.tokenizer()), alpha=0.5, **models
    )
    batch, widths = tiny.first_batch(trainer), []
    masked = batch["labels"] != -100
    ours, theirs = (
        model(**{name: batch[name] for name in ("input_ids", "attention_mask", "labels")}) for model in models.values()
    )
    for model in models.values():
        model.get_output_embeddings().register_forward_hook(lambda _m, _i, logits: widths.append(logits.shape[1]))
    expected = (kl(ours.logits[masked], theirs.logits[masked]).mean() + ours.loss) / 2
    assert trainer.compute_loss(trainer.model, batch).item() == pytest.approx(expected.item(), rel=1e-4)
    assert widths == [masked.sum(1).max()] * 2


@pytest.mark.parametrize(("task", "key"), [("masked-lm", "labels"), ("image-classification", "pixel_values")])
def test_each_epoch_varies_afresh_and_an_evaluation_never_does(task, key):
    trainer, seen = every_task.trainer(task, 1, num_train_epochs=4), []
    compute_loss = trainer.compute_loss
    trainer.compute_loss = lambda model, inputs, **options: (
        seen.append(inputs[key]) or compute_loss(model, inputs, **options)
    )
    before = tiny.first_batch(trainer)[key]
    trainer.train()
    assert len({each.numpy().tobytes() for each in seen}) >= 3
    assert torch.equal(before, tiny.first_batch(trainer)[key])
    assert trainer.teachers.caches == []

import pytest
import torch

from hf_distill import DistillationTrainer, DistillError, Term
from tests import tiny

SPLIT = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4}


class LogitMatching(DistillationTrainer):
    def soft_loss(self, context):
        return (context.student.logits - context.teacher.logits).square().sum(-1)


class WithExtras(DistillationTrainer):
    terms = {"cosine": Term(unit="token", reads=["hidden_states"], weight=2)}

    def extra_losses(self, context):
        pair = context.layer_pairs[-1]
        return {
            "cosine": 1 - torch.cosine_similarity(pair.student, pair.teacher, dim=-1),
            "size": context.student.logits.square().sum(-1),
        }


def test_an_overridden_term_is_scaled_logged_and_cached():
    trainer = tiny.trainer(LogitMatching, alpha=1, num_train_epochs=2, **SPLIT)
    inputs = tiny.tokenizer()(tiny.dataset()["text"][:], padding=True, return_tensors="pt")
    expected = (tiny.model()(**inputs).logits - tiny.teacher()(**inputs).logits).square().sum().item() / 16
    rows = tiny.count_rows(trainer.teacher_model)
    trainer.train()
    assert tiny.logged(trainer, "soft_loss")[0] == pytest.approx(expected, rel=1e-5)
    assert sum(rows) == 16


def test_extra_terms_have_their_own_unit_weight_and_line_in_the_log():
    whole, split = tiny.trained(WithExtras), tiny.trained(WithExtras, **SPLIT)
    entry = split.state.log_history[0]
    parts = 0.7 * entry["soft_loss"] + 0.3 * entry["hard_loss"] + 2 * entry["cosine_loss"] + entry["size_loss"]
    assert parts == pytest.approx(entry["loss"], abs=1e-4)
    assert tiny.distance(whole, split) < 1e-6


def test_an_undeclared_term_can_read_any_layer_and_is_cached_from_then_on():
    class FirstToken(DistillationTrainer):
        def extra_losses(self, context):
            return {
                "first": (context.student.hidden_states[1] - context.teacher.hidden_state(3))[:, 0].square().sum(-1)
            }

    trainer = tiny.trainer(FirstToken, teacher_model=tiny.teacher(width=16), num_train_epochs=3)
    rows = tiny.count_rows(trainer.teacher_model)
    trainer.train()
    assert rows == [16, 16]  # the logits, then once more when the hook turns out to read a layer
    assert min(tiny.logged(trainer, "first_loss")) > 0


def test_hooks_see_the_step_and_can_change_their_unit():
    class Counting(DistillationTrainer):
        terms = {"hidden": Term(unit="example")}

        def hidden_loss(self, context):
            return torch.full((len(context.batch["input_ids"]),), float(context.step))

        def hard_loss(self, context):
            return super().hard_loss(context) * 0 + 5

    trainer = tiny.trained(Counting, hidden_weight=1, num_train_epochs=3, train_dataset=tiny.dataset(16, 2))
    assert tiny.logged(trainer, "hidden_loss") == [0, 1, 2]
    assert tiny.logged(trainer, "hard_loss") == [5, 5, 5]


def test_a_hook_that_averages_is_told_not_to():
    class Averaging(DistillationTrainer):
        def soft_loss(self, context):
            return super().soft_loss(context).mean()

    with pytest.raises(DistillError, match="Return one value for each example"):
        tiny.trained(Averaging)


def test_replacing_compute_loss_without_the_teacher_fails_at_the_first_step():
    class Forgetful(DistillationTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).loss

    trainer = tiny.trainer(Forgetful, eval_dataset=tiny.dataset(4), eval_on_start=True)
    with pytest.raises(DistillError, match="soft_loss, hard_loss, hidden_loss or extra_losses"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_replacing_compute_loss_with_a_batch_mean_works_as_in_the_stock_trainer():
    class Tutorial(DistillationTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return (model(**inputs).logits - self.teacher_model(**inputs).logits).square().sum(-1).mean()

    data = tiny.dataset().add_column("length", [1] * 16)
    assert (
        tiny.distance(tiny.trained(Tutorial, train_dataset=data, **SPLIT), tiny.trained(LogitMatching, alpha=1)) < 1e-6
    )


def test_a_misspelt_declaration_is_refused_and_one_that_is_merely_absent_is_not():
    class Misspelt(WithExtras):
        terms = WithExtras.terms | {"sizes": Term(weight=0.1)}

    class Absent(WithExtras):
        terms = WithExtras.terms | {"late": Term(weight=0.1)}

    with pytest.raises(DistillError, match="returns 'size', and `terms` declares 'sizes'"):
        tiny.trained(Misspelt)
    assert tiny.distance(tiny.trained(Absent), tiny.trained(WithExtras)) == 0

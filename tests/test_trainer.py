"""What must keep working as in the stock Trainer: evaluating, saving, resuming and searching."""

import inspect
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from datasets import ClassLabel
from transformers import AutoModelForSequenceClassification, DataCollatorWithFlattening, EarlyStoppingCallback, Trainer

from hf_distill import DistillationTrainer, DistillError
from hf_distill.compat import GROUP_BY_LENGTH
from tests import tiny


def accuracy(scored):
    return {"accuracy": (scored.predictions.argmax(-1) == scored.label_ids).mean()}


def logits_of(model, texts):
    with torch.no_grad():
        return model.eval()(**tiny.tokenizer()(list(texts), padding=True, return_tensors="pt")).logits


def with_classes(names):
    return tiny.dataset().cast_column("labels", ClassLabel(names=names))


def with_old_key_names(folder):
    """As in bert-base-uncased, whose LayerNorm weights are stored as gamma and beta."""
    path = tiny.save(tiny.model(dropout=0.1), folder) / "model.safetensors"
    renamed = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): value.clone()
        for name, value in safetensors.torch.load_file(path).items()
    }
    safetensors.torch.save_file(renamed, path, metadata={"format": "pt"})
    return folder


def test_eval_loss_is_the_task_loss_whatever_the_weights_and_never_runs_the_teacher():
    data = tiny.dataset(21, unlabelled_every=2)
    expected = torch.nn.functional.cross_entropy(logits_of(tiny.model(), data["text"]), torch.tensor(data["labels"][:]))
    for options in ({"alpha": 0.1}, {"alpha": 1, "temperature": 9, "hidden_weight": 3}):
        trainer = tiny.trainer(eval_dataset=data, compute_metrics=accuracy, **options)
        calls = tiny.count_rows(trainer.teacher_model)
        metrics = trainer.evaluate()
        assert metrics["eval_loss"] == pytest.approx(expected.item(), abs=1e-5)
        assert "eval_accuracy" in metrics
        assert calls == []


def test_predict_gives_the_logits_alone_and_in_order():
    trainer = tiny.trained(hidden_weight=1, **GROUP_BY_LENGTH)
    data = tiny.dataset(17)
    for rows in (data, data.remove_columns("labels")):
        np.testing.assert_allclose(trainer.predict(rows).predictions, logits_of(trainer.model, data["text"]), atol=1e-5)


def test_the_saved_student_is_a_plain_model():
    trainer = tiny.trainer(hidden_weight=1, hub_token="hf_secret", save_strategy="epoch")

    class SaveMidway(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            trainer.save_model("midway")

    trainer.add_callback(SaveMidway())
    trainer.train()
    trainer.save_model("student")

    assert trainer.model.state_dict().keys() == tiny.model().state_dict().keys()
    for folder in ("midway", "student"):
        assert safetensors.torch.load_file(f"{folder}/model.safetensors").keys() == tiny.model().state_dict().keys()
    reloaded = AutoModelForSequenceClassification.from_pretrained("student")
    assert list(reloaded(torch.tensor([[2, 5, 3]]))) == ["logits"]
    assert reloaded.config.problem_type == "single_label_classification"
    assert torch.equal(logits_of(reloaded, ["the film"]), logits_of(trainer.model, ["the film"]))
    assert [path for path in Path().rglob("*") if path.is_file() and b"hf_secret" in path.read_bytes()] == []


@pytest.mark.parametrize("grouping", [{}, GROUP_BY_LENGTH])
def test_resuming_ends_like_an_uninterrupted_run(grouping):
    options = {"model": with_old_key_names("old"), "train_dataset": tiny.dataset(24), "hidden_weight": 1, **grouping}
    options |= {"optim": "adamw_torch", "learning_rate": 0.01, "per_device_train_batch_size": 8, "num_train_epochs": 3}
    whole = tiny.trained(save_strategy="steps", save_steps=1, **options)
    for step in (3, 4):
        resumed = tiny.trainer(**options)
        resumed.train(f"out/checkpoint-{step}")
        assert tiny.distance(whole, resumed) == 0
        assert tiny.logged(resumed, "hidden_loss") == tiny.logged(whole, "hidden_loss")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda: {"temperature": 2}, "temperature was 4.0 and is now 2.0"),
        (lambda: {"teacher_model": tiny.teacher(seed=5)}, "the teacher is another one"),
        (lambda: {"train_dataset": tiny.dataset(15)}, "the training data differs"),
    ],
)
def test_resuming_towards_another_target_is_refused(change, message):
    tiny.trained(save_strategy="epoch")
    with pytest.raises(DistillError, match=message):
        tiny.trainer(num_train_epochs=2, **change()).train(resume_from_checkpoint=True)


def test_a_run_whose_callback_schedules_the_temperature_resumes():
    class Cooling(transformers.TrainerCallback):
        def on_step_begin(self, args, state, *_, **__):
            args.temperature = 3.0 - state.global_step

    whole = tiny.trained(callbacks=[Cooling()], num_train_epochs=3, save_strategy="epoch")
    resumed = tiny.trainer(callbacks=[Cooling()], num_train_epochs=3)
    resumed.train("out/checkpoint-2")
    assert tiny.distance(whole, resumed) == 0


def test_early_stopping_ends_on_the_best_checkpoint():
    scores = iter([0.5, 0.9, 0.4, 0.3, 1.0])
    trainer = tiny.trained(
        model=with_old_key_names("old"),
        eval_dataset=tiny.dataset(4),
        compute_metrics=lambda _: {"score": next(scores)},
        callbacks=[EarlyStoppingCallback(2)],
        hidden_weight=1,
        num_train_epochs=5,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        metric_for_best_model="score",
    )
    best = safetensors.torch.load_file("out/checkpoint-2/model.safetensors")
    assert trainer.state.global_step == 4
    assert all(torch.equal(value, best[name]) for name, value in trainer.model.state_dict().items())
    assert trainer.lineage()["validation"]["score"] == 0.9


def test_model_init_gives_each_run_fresh_projectors():
    trainer = tiny.trained(model_init=lambda: tiny.model(), hidden_weight=1)
    first = tiny.weights(trainer)
    trainer.train()
    assert torch.equal(first, tiny.weights(trainer))
    assert tiny.distance(trainer, tiny.trained(hidden_weight=1)) < 1e-6


def test_a_trial_sets_the_loss_even_where_the_arguments_began_as_integers():
    trainer = tiny.trainer(model_init=lambda: tiny.model(), eval_dataset=tiny.dataset(4), alpha=1, hidden_weight=0)
    trainer.hyperparameter_search(lambda _: {"alpha": 0.7, "hidden_weight": 0.5}, n_trials=2, backend="optuna")
    assert tiny.logged(trainer) == pytest.approx(tiny.logged(tiny.trained(alpha=0.7, hidden_weight=0.5)))


def test_the_users_own_optimizer_trains_the_projectors_too():
    student = tiny.model()
    own = tiny.trained(model=student, optimizers=(torch.optim.SGD(student.parameters(), 0.05), None), hidden_weight=1)
    assert tiny.distance(own, tiny.trained(hidden_weight=1)) < 1e-6


def test_a_stream_trains_like_a_table():
    streamed = tiny.trained(train_dataset=tiny.dataset().to_iterable_dataset(), max_steps=1, hidden_weight=1)
    assert tiny.distance(streamed, tiny.trained(hidden_weight=1)) < 1e-6


def test_a_wrapper_that_takes_any_keyword_trains_and_evaluates():
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny.model()

        def forward(self, **inputs):
            return self.inner(**inputs).logits

    trainer = tiny.trained(model=Wrapper(), eval_dataset=tiny.dataset(), compute_metrics=accuracy)
    assert tiny.distance(trainer, tiny.trained()) < 1e-6
    assert {"eval_loss", "eval_accuracy"} <= trainer.evaluate().keys()


def test_a_folder_stored_in_half_precision_is_loaded_in_fp32():
    folder = tiny.save(tiny.model().half(), "half")
    trainer = tiny.trainer(model=folder, teacher_model=folder, processing_class=None)
    assert trainer.model.dtype == trainer.teacher_model.dtype == torch.float32
    assert tiny.loss(trainer) > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"train_dataset": tiny.dataset().map(lambda _: {"labels": 3})}, "labels 3, but the student has 3"),
        (lambda: {"train_dataset": [{"input_ids": [2, 3], "label": 7}]}, "labels 7, but the student has 3"),
        (lambda: {"train_dataset": tiny.dataset().remove_columns("labels"), "alpha": 0}, "gold labels alone"),
        (lambda: {"train_dataset": tiny.dataset().remove_columns("labels").rename_column("text", "label")}, "text or"),
        (
            lambda: {"train_dataset": with_classes(tiny.CLASSES[::-1])},
            "renum",
        ),
        (lambda: {"data_collator": DataCollatorWithFlattening()}, "not one that packs"),
        (lambda: {"model": tiny.model(classes=1)}, "num_labels=3 .* does not do the task regression"),
        (lambda: {"model": tiny.model(problem_type="multi_label_classification")}, "multi-label takes a 0 or a 1"),
        (lambda: {"hidden_weight": 1, "layer_map": [(1, 5)]}, "teacher has no layer 5"),
        (lambda: {"model": tiny.model(classes=3), "train_dataset": with_classes(["GOOD", "FINE", "BAD"])}, "renumber"),
        (lambda: {"train_dataset": [{"input_ids": [2, 3]}], "alpha": 0}, "no labels and the teacher no weight"),
        (lambda: {"train_dataset": tiny.dataset().select_columns(["text", "labels"])}, "Tokenize them first"),
        (lambda: {"label_names": ["gold"]}, "label_names"),
        (lambda: {"teacher_cache_dir": str(tiny.write_csv("file", []) / "cache")}, "another teacher_cache_dir"),
        (lambda: {"model": "./nowhere"}, "Cannot load './nowhere'"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(DistillError, match=message):
        tiny.trained(**options())


def test_labels_under_another_name_are_pointed_out():
    with pytest.warns(UserWarning, match="If 'Intent' holds gold labels, rename it"):
        tiny.trainer(train_dataset=tiny.dataset().rename_column("labels", "Intent"))


def test_every_private_method_that_we_override_is_still_there_and_still_called():
    ours = {
        name for base in DistillationTrainer.__mro__[:-2] for name in vars(base) if name[0] == "_" and name[1] != "_"
    }
    expected = {
        "_get_train_sampler": ["train_dataset"],
        "_get_eval_sampler": ["eval_dataset"],
        "_set_signature_columns_if_needed": [],
        "_inner_training_loop": ["batch_size"],
        "_load_from_checkpoint": ["resume_from_checkpoint", "model"],
        "_load_best_model": [],
        "_save": ["output_dir", "state_dict"],
        "_push_from_checkpoint": ["checkpoint_folder"],
    }
    assert ours & set(vars(Trainer)) == expected.keys()
    source = inspect.getsource(Trainer)
    for name, parameters in (expected | {"_prepare_inputs": ["inputs"]}).items():
        assert list(inspect.signature(getattr(Trainer, name)).parameters)[1:][: len(parameters)] == parameters
        assert f"self.{name}" in source


def test_the_record_has_the_scores_of_every_evaluation_set():
    sets = {"first": tiny.dataset(4), "second": tiny.dataset(6)}
    trainer = tiny.trained(eval_dataset=sets, eval_strategy="epoch")
    assert trainer.lineage()["validation"] == {
        f"{name}_loss": tiny.logged(trainer, f"eval_{name}_loss")[0] for name in sets
    }

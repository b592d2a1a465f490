"""Choosing losses and features through the arguments, and weights that change."""

import pytest
from torch.nn import functional

from hf_distill import DistillError
from hf_distill.losses import FEATURE_LOSSES
from hf_distill.tasks import TASKS
from hf_distill.workflows.config import write_config
from hf_distill.workflows.flags import read_flags
from hf_distill.workflows.preparation import prepare
from hf_distill.workflows.run import Run
from hf_distill.workflows.starts import build_student
from tests import every_task, tiny


def inputs_of(trainer):
    return {name: value for name, value in tiny.first_batch(trainer).items() if name != "labels"}


@pytest.mark.parametrize("task", every_task.NAMES)
def test_every_loss_that_a_task_takes_has_its_line_and_its_weight(task):
    names = [*TASKS[task].soft_losses, *(name for name in FEATURE_LOSSES if name not in TASKS[task].unsuited_losses)]
    weights = {name: 0.01 * (index + 1) for index, name in enumerate(names)}
    trainer = every_task.trained(task, losses=weights, alpha=0.5, learning_rate=1e-3)
    entry = trainer.state.log_history[0]
    assert all(entry[f"{name}_loss"] > 0 for name in names)
    parts = {"soft": 0.5, "hard": 0.5, **weights}
    assert sum(weight * entry[f"{name}_loss"] for name, weight in parts.items()) == pytest.approx(
        entry["loss"], rel=1e-3
    )
    assert tiny.weights(trainer).isfinite().all()


@pytest.mark.parametrize("architecture", ["bert", "distilbert", "roberta"])
def test_the_attention_term_is_on_the_models_own_maps_even_under_fused_attention(architecture):
    models = {"model": tiny.model(architecture), "teacher_model": tiny.teacher(architecture)}
    trainer = tiny.trainer(losses={"attention_kl": 1}, layer_map=[(2, 3)], alpha=1, **models)
    with_term, inputs = tiny.loss(trainer), inputs_of(trainer)
    trainer.args.losses = None
    eager = {"attn_implementation": "eager"}
    ours, theirs = (
        type(each).from_pretrained(tiny.save(each, name), **eager)(**inputs, output_attentions=True).attentions
        for name, each in models.items()
    )
    divergence = functional.kl_div(ours[1].clamp(min=1e-30).log(), theirs[2], reduction="none").sum(-1).mean(1)
    assert with_term - tiny.loss(trainer) == pytest.approx(
        divergence[inputs["attention_mask"].bool()].mean().item(), rel=1e-3
    )


@pytest.mark.parametrize("architecture", ["deberta-v2", "modernbert", "electra"])
def test_relations_need_no_equal_width_or_heads_and_are_zero_for_a_copy(architecture):
    options = {"alpha": 1, "hidden_weight": 1, "hidden_loss": "minilm", "teacher_model": tiny.teacher(architecture)}
    assert tiny.loss(tiny.trainer(model=tiny.teacher(architecture), **options)) == pytest.approx(0, abs=1e-5)
    other = tiny.trained(model=tiny.model(num_attention_heads=4), **options)
    assert tiny.logged(other, "hidden_loss")[0] > 0
    assert list(other.projectors.parameters()) == []


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_module_by_name_is_the_layer_by_number(checkpointed):
    by_name, by_number = (
        tiny.trained(layer_map=pairs, hidden_weight=5, gradient_checkpointing=checkpointed)
        for pairs in ("bert.encoder.layer.0:bert.encoder.layer.3.output", [(1, 4)])
    )
    assert tiny.distance(by_name, by_number) < 1e-6


def test_maps_of_other_sizes_are_compared_before_an_in_place_relu():
    student, teacher, task = every_task.cnn(), every_task.resnet().eval(), "image-classification"
    options = {
        "hidden_loss": "attention_transfer",
        "hidden_weight": 1,
        "layer_map": [("0", 1)],
        "augment_images": False,
    }
    trainer = every_task.trainer(task, 8, model=student, teacher_model=teacher, **options)
    pixels = inputs_of(trainer)["pixel_values"]
    theirs = teacher(pixels, output_hidden_states=True).hidden_states[1]
    maps = [functional.avg_pool2d(student[0](pixels), 4), theirs]
    energies = [functional.normalize(each.square().mean(1).flatten(1)) for each in maps]
    trainer.train()
    assert tiny.logged(trainer, "hidden_loss") == pytest.approx(
        [(energies[0] - energies[1]).square().sum(1).mean().item()], rel=1e-4
    )


def test_schedules_follow_the_steps():
    steps = {"per_device_train_batch_size": 4, "learning_rate": 0.0, "train_dataset": tiny.dataset(1).select([0] * 16)}
    scheduled = tiny.trained(
        schedule={"temperature": [8, 4], "alpha": [(0.25, 1), (0.75, 0)], "cosine": [0, 4]}, **steps
    )
    assert tiny.logged(scheduled, "soft_weight") == pytest.approx([1, 1, 0.5, 0])
    assert tiny.logged(scheduled, "cosine_weight") == pytest.approx([0, 1, 2, 3])
    at_six = tiny.logged(tiny.trained(temperature=6, **steps), "soft_loss")[0]
    # T² magnifies the rounding of the two runs; the steps on either side are 2% away.
    assert tiny.logged(scheduled, "soft_loss")[2] == pytest.approx(at_six, rel=1e-4)


def test_layers_first_leaves_the_head_alone_and_then_the_projectors():
    options = {"schedule": "layers_first", "hidden_weight": 2, "per_device_train_batch_size": 4}
    trainer = tiny.trained(**options)
    assert tiny.logged(trainer, "hidden_weight") == pytest.approx([2, 2, 0, 0])
    assert tiny.logged(trainer, "soft_weight") == pytest.approx([0, 0, 0.7, 0.7])


def test_balancing_divides_each_term_by_its_mean_so_far():
    trainer = tiny.trained(balance_losses=True, hidden_weight=2, per_device_train_batch_size=4)
    first, second, *_ = tiny.logged(trainer, "hidden_loss")
    assert tiny.logged(trainer, "hidden_weight")[:3] == pytest.approx([2, 2 / first, 4 / (first + second)], rel=1e-4)
    last = trainer.state.log_history[3]
    assert sum(last[f"{name}_weight"] * last[f"{name}_loss"] for name in ("soft", "hard", "hidden")) == pytest.approx(
        last["loss"], abs=1e-4
    )


def test_flags_and_a_replayed_config_give_the_same_settings(tmp_path):
    flags = [
        "--losses",
        "cosine=2,rkd=0.5",
        "--schedule",
        "alpha=1:0.5",
        "--layer_map",
        "lstm:12,1:bert.encoder.layer.3",
    ]
    args = tiny.arguments(**read_flags(flags))
    expected = {"losses": {"cosine": 2, "rkd": 0.5}, "schedule": {"alpha": [(0, 1), (1, 0.5)]}}
    expected["layer_map"] = [("lstm", 12), (1, "bert.encoder.layer.3")]
    write_config(tmp_path / "config.yaml", expected)
    for each in (args, tiny.arguments(**read_flags(["--config", "config.yaml"]))):
        assert {name: getattr(each, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"soft_loss": "cosine"}, "soft_loss names 'cosine'. Use one of 'kl'"),
        ({"losses": "cosine"}, "Give a dict"),
        ({"losses": {"cosine": -1}}, "The weight of cosine"),
        ({"losses": {"margin_mse": 1}}, "text-classification cannot take the loss 'margin_mse'"),
        ({"schedule": "alpha=0:2"}, "alpha is '2'"),
        ({"schedule": {"alpha": [(1, 0), (0, 1)]}}, "rising order"),
        ({"schedule": "temprature=8:1"}, "schedule names 'temprature'"),
        ({"schedule": "layers_first"}, "needs a term on features"),
        ({"hidden_weight": 1, "layer_map": [("bert.poler", 1)]}, "no such module. It has 'bert.pooler'"),
        ({"hidden_weight": 1, "layer_map": [("bert.pooler", 1)]}, "only one of them has a vector for each token"),
        ({"losses": {"minilm": 1}, "layer_map": [(0, 0)]}, "needs a pair of layers"),
        ({"losses": {"attention_mse": 1}, "model": tiny.model(num_attention_heads=4)}, "Use the loss 'minilm'"),
        ({"hidden_weight": 1, "model": every_task.BiLSTM()}, "student has no numbered layers"),
        ({"task": "ner"}, "There is no task 'ner'"),
        ({"task": "regression"}, "does not do the task regression"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, message):
    with pytest.raises(DistillError, match=message):
        tiny.trained(**options)


@pytest.mark.parametrize(("count", "expected"), [(20, ("hidden_mse", False)), (21, ("cosine", True))])
def test_a_run_weighs_the_hidden_states_less_where_the_classes_are_many(count, expected, tmp_path):
    names = [f"class {number}" for number in range(count)]
    data = tiny.write_csv("a.csv", [(text, names[row % count]) for row, (text, _) in enumerate(tiny.reviews(200))])
    run = Run(
        {
            "teacher": tiny.save(tiny.teacher(classes=names), "teacher"),
            "data": data,
            "student_layers": 2,
            "output_dir": "run",
        }
    )
    build_student(run, prepare(run, tmp_path))
    assert (run.args.hidden_loss, run.args.balance_losses) == expected
    assert run.args.layer_map == [(1, 2)]  # without (2, 4), so that the last layer takes its shortcut


def test_a_changed_loss_is_not_resumed():
    options = {"save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 8}
    tiny.trained(soft_loss="jsd", **options)
    with pytest.raises(DistillError, match="soft_loss was 'jsd' and is now None"):
        tiny.trainer(**options).train("out/checkpoint-1")

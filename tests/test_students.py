import pytest
import torch
from transformers import AutoModelForSequenceClassification

from hf_distill import DistillError, make_student
from hf_distill.workflows.preparation import prepared
from hf_distill.workflows.starts import build_student
from tests import every_task, tiny


def layers(model):
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_cut_student_has_the_teachers_layers_trains_and_reloads(architecture):
    teacher = tiny.teacher(architecture, layers=5).eval()
    config = teacher.config.to_dict()
    inputs = tiny.tokenizer(kind="DistilBert")(tiny.dataset()["text"][:], padding=True, return_tensors="pt")

    student = make_student(teacher, num_layers=3)

    ours, theirs = (each(**inputs, output_hidden_states=True).hidden_states for each in (student, teacher))
    assert len(ours) == 4
    torch.testing.assert_close(ours[:2], theirs[:2])
    for ours, theirs in enumerate([0, 2, 4]):
        torch.testing.assert_close(
            layers(student)[ours].state_dict(), layers(teacher)[theirs].state_dict(), atol=0, rtol=0
        )
    torch.testing.assert_close(make_student(teacher, 5)(**inputs).logits, teacher(**inputs).logits)

    trainer = tiny.trained(
        model=student, teacher_model=teacher, hidden_weight=1, num_train_epochs=3, learning_rate=1e-3
    )
    assert tiny.logged(trainer)[-1] < tiny.logged(trainer)[0]
    assert teacher.config.to_dict() == config
    assert all(map(torch.equal, teacher.parameters(), tiny.teacher(architecture, layers=5).parameters(), strict=True))

    trainer.save_model("student")
    reloaded, report = AutoModelForSequenceClassification.from_pretrained("student", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(reloaded(**inputs).logits, student.eval()(**inputs).logits)


@pytest.mark.parametrize(
    ("architecture", "by_layer"),
    [
        ("gpt_neo", {"num_layers": 4, "attention_types": [[["global", "local"], 2]]}),
        ("longformer", {"attention_window": [4] * 4}),
    ],
)
def test_settings_for_each_layer_are_cut_with_the_layers(architecture, by_layer):
    teacher, ids = tiny.teacher(architecture, **by_layer).eval(), torch.tensor([[2, 5, 6, 3]])
    student = make_student(teacher, 2, first_layers=True)
    reloaded = AutoModelForSequenceClassification.from_pretrained(tiny.save(student, "student"))
    ours, theirs = (each(ids, output_hidden_states=True).hidden_states for each in (reloaded, teacher))
    torch.testing.assert_close(ours[:2], theirs[:2])


@pytest.mark.parametrize("architecture", ["bart", "t5"])
def test_a_classifier_with_two_stacks_gets_a_weight_from_its_decoders_states(architecture):
    teacher, tokenizer = tiny.pooling_at_the_end(architecture, layers=3).eval(), tiny.tokenizer(kind="Bart")
    given = {"teacher": tiny.save(teacher, "teacher", tokenizer), "data": tiny.write_csv("a.csv", tiny.reviews(40))}
    with prepared(given | {"output_dir": "run", "student_layers": 1}) as (run, job):
        build_student(run, job)
        rows = [torch.tensor([tokenizer.encode(text)]) for text in job.splits.train.sample(16).inputs()]
    states = torch.cat([teacher(ids, output_hidden_states=True).decoder_hidden_states[-1][0] for ids in rows])
    assert run.args.hidden_weight == pytest.approx(8 / states.square().mean().item(), rel=0.05)


@pytest.mark.parametrize(
    ("architecture", "depth", "expected"),
    [
        ("bert", 12, [0]),
        ("bert", 12, [0, 5, 11]),
        ("bert", 4, [0, 1, 3]),
        ("modernbert", 10, [0, 4, 8]),  # layer 9 attends globally, and the student's layer 2 does not
        ("modernbert", 10, [0, 2, 5, 9]),
    ],
)
def test_the_kept_layers_are_spread_evenly_and_keep_their_kind(architecture, depth, expected):
    teacher = tiny.model(architecture, layers=depth)
    for number, layer in enumerate(layers(teacher)):
        torch.nn.init.constant_([*layer.parameters()][-1], number)
    assert [[*layer.parameters()][-1].mean() for layer in layers(make_student(teacher, len(expected)))] == expected


@pytest.mark.parametrize(
    ("task", "has_head", "expected"),
    [
        ("token-classification", False, [0, 1]),
        ("token-classification", True, [0, 3]),
        ("text-classification", False, [0, 3]),
    ],
)
def test_only_a_tagger_with_a_new_head_keeps_its_first_layers(task, has_head, expected):
    source = every_task.model(task, layers=4)
    for number, layer in enumerate(layers(source)):
        torch.nn.init.constant_([*layer.parameters()][-1], number)
    given = {"student": str(tiny.save(source if has_head else source.base_model, "start")), "student_layers": 2}
    with prepared(given | {"data": every_task.write(task), "task": task, "output_dir": "run"}) as (run, job):
        assert [[*layer.parameters()][-1].mean() for layer in layers(build_student(run, job).model)] == expected


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_dropout_can_be_turned_off(architecture):
    teacher, inputs = tiny.teacher(architecture, dropout=0.3), torch.tensor([[2, 5, 6, 7, 3]])
    for dropout, repeatable in ((None, False), (0, True)):
        student = make_student(teacher, 2, dropout=dropout).train()
        assert torch.equal(student(inputs).logits, student(inputs).logits) is repeatable


def test_a_student_of_a_frozen_half_precision_teacher_is_trainable_in_fp32():
    for teacher in (tiny.teacher().half().requires_grad_(False), tiny.save(tiny.teacher().half(), "teacher")):
        assert {(p.dtype, p.requires_grad) for p in make_student(teacher, 2).parameters()} == {(torch.float32, True)}


@pytest.mark.parametrize("depth", [0, 5, 1.5])
def test_a_depth_out_of_range_is_refused(depth):
    with pytest.raises(DistillError, match="Ask for 1 to 4"):
        make_student(tiny.teacher(), depth)

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from hf_distill import DistillError, make_student
from tests import tiny


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_cut_student_computes_the_teachers_first_layers_trains_and_reloads(architecture):
    teacher = tiny.teacher(architecture, layers=5).eval()
    config = teacher.config.to_dict()
    inputs = tiny.tokenizer(kind="DistilBert")(tiny.dataset()["text"][:], padding=True, return_tensors="pt")

    student = make_student(teacher, num_layers=3)

    ours, theirs = (each(**inputs, output_hidden_states=True).hidden_states for each in (student, teacher))
    assert len(ours) == 4
    torch.testing.assert_close(ours[:3], theirs[:3])  # some models normalise the last one
    torch.testing.assert_close(make_student(teacher, 5)(**inputs).logits, teacher(**inputs).logits)

    trainer = tiny.trained(
        model=student, teacher_model=teacher, hidden_weight=1, num_train_epochs=3, learning_rate=1e-3
    )
    assert tiny.logged(trainer)[-1] < tiny.logged(trainer)[0]
    assert teacher.config.to_dict() == config
    assert all(map(torch.equal, teacher.parameters(), tiny.teacher(architecture, layers=5).parameters()))

    trainer.save_model("student")
    reloaded, report = AutoModelForSequenceClassification.from_pretrained("student", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(reloaded(**inputs).logits, student.eval()(**inputs).logits)


def test_a_student_of_a_frozen_half_precision_teacher_is_trainable_in_fp32():
    for teacher in (tiny.teacher().half().requires_grad_(False), tiny.save(tiny.teacher().half(), "teacher")):
        assert {(p.dtype, p.requires_grad) for p in make_student(teacher, 2).parameters()} == {(torch.float32, True)}


@pytest.mark.parametrize("layers", [0, 5, 1.5])
def test_a_depth_out_of_range_is_refused(layers):
    with pytest.raises(DistillError, match="Ask for 1 to 4"):
        make_student(tiny.teacher(), layers)

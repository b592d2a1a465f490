"""Each task on a GPU. Whole runs take one by themselves, so the other tests cover those where there is one."""

import pytest

from hf_distill import distill
from hf_distill.inference import TorchPredictor
from tests import every_task, tiny

pytestmark = tiny.NEEDS_A_GPU
TWO_EPOCHS = {"hidden_weight": 0.5, "num_train_epochs": 2, "learning_rate": 0.01}


@pytest.mark.parametrize("task", every_task.NAMES)
def test_a_gpu_makes_the_update_of_the_cpu(task):
    on_cpu, on_gpu = (every_task.trained(task, use_cpu=cpu, **TWO_EPOCHS) for cpu in (True, False))
    assert next(on_gpu.model.parameters()).is_cuda
    assert tiny.distance(on_cpu, on_gpu) < 1e-3


@pytest.mark.parametrize("task", every_task.NAMES)
def test_a_teacher_on_the_cpu_teaches_as_one_beside_the_student(task):
    beside, apart = (every_task.trained(task, use_cpu=False, teacher_device=at, **TWO_EPOCHS) for at in (None, "cpu"))
    assert (beside.teacher_model.device.type, apart.teacher_model.device.type) == ("cuda", "cpu")
    assert tiny.distance(beside, apart) < 1e-3


def test_a_run_keeps_a_teacher_that_is_placed_on_the_cpu_there(trained_teacher, monkeypatch):
    on_batch, seen = TorchPredictor.on_batch, set()

    def watched(self, feed):
        seen.add((getattr(self.model.config, "num_hidden_layers", 0) > 1, self.model.device.type))
        return on_batch(self, feed)

    monkeypatch.setattr(TorchPredictor, "on_batch", watched)
    data = tiny.write_csv("reviews.csv", tiny.reviews(200))
    distill(trained_teacher, None, data, "run", student_layers=1, teacher_device="cpu", max_steps=2)
    assert seen == {(True, "cpu"), (False, "cpu"), (False, "cuda")}


def test_a_bag_of_ngrams_learns_from_texts_without_labels(trained_teacher):
    data = tiny.write_csv("texts.csv", [(text,) for text, _ in tiny.reviews(400)], header=("text",))
    assert distill(trained_teacher, "ngrams", data, "run").metrics["int8"]["agreement"] > 0.8

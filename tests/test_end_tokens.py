"""Classifiers that pool at the end token, on texts that spell it."""

import datasets
import pytest
import torch

from hf_distill.features.capture import Capture
from tests import tiny

TEXTS = ["the film was very great and it", "a [SEP] b [SEP] dull", "a [SEP] b", "it was dull"]


@pytest.mark.parametrize("architecture", ["bart", "t5"])
def test_a_batch_trains_as_its_rows_do_one_by_one(architecture):
    tokenizer, students = tiny.tokenizer(kind="Bart", eos_token="[SEP]"), []
    rows = datasets.Dataset.from_dict({**tokenizer(TEXTS), "labels": [2, 0, 1, 0]})
    for size in (4, 1):
        student, teacher = (tiny.pooling_at_the_end(architecture, seed=seed) for seed in (0, 1))
        before = student.classification_head.out_proj.weight.clone()
        batches = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 4 // size}
        given = {"model": student, "teacher_model": teacher, "processing_class": tokenizer, "train_dataset": rows}
        students.append(tiny.trained(**given, **batches))
        assert not torch.equal(student.classification_head.out_proj.weight, before)
    assert tiny.distance(*students) < 1e-5


def test_a_loss_on_attention_reads_the_stack_whose_layers_are_mapped():
    model = tiny.pooling_at_the_end("bart")
    found, _ = Capture(model, ["query.1"], "student").modules["query.1"]
    assert found is model.model.decoder.layers[0].self_attn.q_proj

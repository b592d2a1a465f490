"""A student that the user has wrapped with PEFT, in the bare trainer."""

from pathlib import Path

import pytest
import torch
from transformers import TrainerCallback

from hf_distill import DistillError, sentences
from hf_distill.hub.card import SIGNATURE
from hf_distill.students.adapters import with_lora
from hf_distill.tasks import TASKS
from tests import every_task, tiny

peft = pytest.importorskip("peft")
EVERY_STEP = {"per_device_train_batch_size": 4, "save_strategy": "steps", "save_steps": 1}


def adapted(network):
    torch.manual_seed(0)
    return peft.get_peft_model(network, peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False))


def embedder():
    """It is narrower than its teacher, and has no pooling yet."""
    return adapted(tiny.model().base_model)


@pytest.mark.parametrize("task", ["text-classification", "embeddings"])
def test_projectors_and_an_adopted_head_are_resumed_too(task):
    def trainer():
        student = embedder() if task == "embeddings" else adapted(tiny.model())
        return every_task.trainer(task, model=student, hidden_weight=1, **EVERY_STEP)

    whole, resumed = trainer(), trainer()
    whole.train()
    resumed.train("out/checkpoint-2")
    assert tiny.distance(whole, resumed) < 1e-6


def test_an_embedder_is_saved_with_the_head_of_its_best_step_that_it_trained_through():
    heads = []

    class Watch(TrainerCallback):
        def on_step_end(self, *_args, model, **_kwargs):
            heads.append(model.sentence_head.dense[0].weight.detach().clone())

    teacher, steps = every_task.teacher("embeddings"), iter([1, 0, 0, 0])
    sentences.attach_head(teacher, sentences.SentenceHead(sentences.MEAN | {"pooling": ["cls"], "normalize": True}))
    options = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "load_best_model_at_end": True,
        "metric_for_best_model": "own",
    }
    options |= {"eval_dataset": every_task.dataset("embeddings", 4), "compute_metrics": lambda _: {"own": next(steps)}}
    trainer = every_task.trained(
        "embeddings", model=embedder(), teacher_model=teacher, callbacks=[Watch()], **EVERY_STEP, **options
    )
    trainer.save_model("student")

    saved, batch = TASKS["embeddings"].load("student"), tiny.tokenizer()(["a great film"], return_tensors="pt")
    assert saved.sentence_head.dense[0].weight.equal(heads[0])
    assert not heads[0].equal(heads[-1])
    torch.testing.assert_close(saved(**batch).sentence_embedding, trainer.model.eval()(**batch).sentence_embedding)


def test_every_adapter_of_an_embedder_gets_a_gradient():
    student = with_lora(TASKS["embeddings"].load(every_task.saved_teacher("embeddings")), 2)
    student(input_ids=torch.tensor([[2, 5, 3]]))["sentence_embedding"].sum().backward()
    assert {each.grad is None for each in student.parameters() if each.requires_grad} == {False}


def test_checkpointed_layers_train_their_adapters():
    plain, checkpointed = (tiny.trained(model=adapted(tiny.model()), gradient_checkpointing=on) for on in (False, True))
    assert tiny.distance(plain, checkpointed) < 1e-6


@pytest.mark.parametrize("options", [{"hidden_weight": 1}, {"teacher_model": None, "teacher_ema": 0.9}])
def test_the_base_may_stay_in_half_precision(options):
    whole, halved = (tiny.trained(model=adapted(each), **options) for each in (tiny.model(), tiny.model().bfloat16()))
    assert tiny.logged(halved) == pytest.approx(tiny.logged(whole), rel=0.1)


def test_adapters_that_cannot_be_merged_are_refused():
    (student := tiny.model()).add_adapter(peft.LoraConfig(target_modules=["query"]))
    with pytest.raises(DistillError, match="get_peft_model"):
        tiny.trainer(model=student)


def test_unmerged_adapters_get_our_card_and_never_push_their_local_base(hub):
    base = TASKS["text-classification"].load(tiny.save(tiny.model(), Path("base").resolve()))
    trainer = tiny.trained(model=adapted(base))
    base.is_quantized = True
    with pytest.raises(DistillError, match="name the local folder"):
        trainer.push_to_hub(onnx=False)
    assert SIGNATURE in (card := Path("out/README.md").read_text())
    assert str(Path.cwd()) not in card
    assert not hub.repositories["tester/out"].files

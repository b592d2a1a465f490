"""Training a model that generates text, against plain PyTorch on whole logits."""

import json
from pathlib import Path

import datasets
import pytest
import torch
from tokenizers.processors import TemplateProcessing
from torch.nn import functional
from transformers import AutoModelForCausalLM, DataCollatorForLanguageModeling

from hf_distill import DistillationTrainer, DistillError, Term, distill, make_student
from hf_distill.cli import main
from hf_distill.exchanges import TEXT, Exchange
from hf_distill.losses import chunked
from hf_distill.packing import PACKABLE, packing
from hf_distill.serving.manifest import read_manifest
from hf_distill.tasks import TASKS
from tests import tiny, writers
from tests.writers import END, said

T, ALPHA, BETA = 2.0, 0.6, 0.3


def divergence(name, student, teacher):
    q, p = ((each / T).softmax(-1) for each in (student, teacher))
    mixed = BETA * p + (1 - BETA) * q

    def kl(first, second):
        return (first * (first / second).log()).sum(-1)

    return T**2 * {"kl": kl(p, q), "reverse_kl": kl(q, p), "jsd": BETA * kl(p, mixed) + (1 - BETA) * kl(q, mixed)}[name]


def whole_logits(network, row):
    """Of the completion's tokens and the end, for one row without padding."""
    tokenizer = writers.tokenizer_for(network)
    prompt, targets = (tokenizer(row[name])["input_ids"] for name in ("prompt", "completion"))
    if network.config.is_encoder_decoder:
        return network(input_ids=torch.tensor([prompt]), labels=torch.tensor([targets])).logits[0], targets
    return network(torch.tensor([prompt + targets])).logits[0, len(prompt) - 1 :], [*targets, END]


def plain_loss(student, teacher, rows, name="kl"):
    ours, targets = zip(*(whole_logits(student, row) for row in rows))
    theirs = torch.cat([whole_logits(teacher, row)[0] for row in rows]).detach()
    hard = functional.cross_entropy(ours := torch.cat(ours), torch.tensor([t for each in targets for t in each]))
    size = min(ours.shape[1], theirs.shape[1])
    return ALPHA * divergence(name, ours[:, :size], theirs[:, :size]).mean() + (1 - ALPHA) * hard


def gradient(loss, network):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(network.parameters()))])


def scored(trainer):
    """Each tokenized row as its unscored and its scored text."""
    decode = trainer.processing_class.decode
    return [
        tuple(
            decode([t for t, label in zip(row["input_ids"], row["labels"]) if (label >= 0) == side]) for side in (0, 1)
        )
        for row in trainer.train_dataset
    ]


@pytest.mark.parametrize(
    ("architecture", "name"),
    [*((each, "kl") for each in ("gpt2", "gemma2", "cohere", "granite", "t5", "bart")),
     *(("llama", each) for each in ("kl", "reverse_kl", "jsd"))],
)  # fmt: skip
def test_the_chunked_loss_is_the_plain_one_in_value_and_gradient(architecture, name, monkeypatch):
    monkeypatch.setattr(chunked, "LOGITS_IN_A_CHUNK", 7 * writers.SIZE)
    trainer = writers.trainer(architecture, soft_loss=name, temperature=T, alpha=ALPHA, jsd_beta=BETA)

    ours = trainer.compute_loss(trainer.model, tiny.first_batch(trainer))

    plain = plain_loss(trainer.model, trainer.teacher_model, writers.pairs()[:8], name)
    assert ours.item() == pytest.approx(plain.item(), rel=1e-5)
    assert torch.allclose(gradient(ours, trainer.model), gradient(plain, trainer.model), atol=2e-5)


def test_no_logits_are_kept_for_the_backward_pass_but_one_chunks(monkeypatch):
    monkeypatch.setattr(chunked, "LOGITS_IN_A_CHUNK", 9 * writers.SIZE)
    trainer, kept = writers.trainer(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.shape) or each, lambda each: each):
        trainer.compute_loss(trainer.model, tiny.first_batch(trainer))
    assert {shape[:-1].numel() for shape in kept if shape[-1:] == (writers.SIZE,)} - {16} == {9}  # 16: the head


def test_a_head_that_is_not_understood_is_refused():
    student = writers.model()
    student.register_forward_hook(lambda _, __, outputs: outputs.__setitem__("logits", outputs.logits**2))
    with pytest.raises(DistillError, match="makes its logits in a way"):
        writers.trained(model=student)


@pytest.mark.parametrize(("ours", "theirs"), [(0, 64), (64, 0)])
def test_one_vocabulary_padded_to_two_sizes(ours, theirs):
    student, teacher = writers.model(vocab_size=writers.SIZE + ours), writers.teacher(vocab_size=writers.SIZE + theirs)
    trainer = writers.trainer(
        model=student,
        teacher_model=teacher,
        temperature=T,
        alpha=ALPHA,
        on_policy=1.0,
        teacher_processing_class=writers.tokenizer(),
    )
    assert tiny.loss(trainer) == pytest.approx(plain_loss(student, teacher, writers.pairs()[:8]).item(), rel=1e-5)
    trainer.args.max_new_tokens = 20
    assert trainer.train().training_loss > 0  # the teacher can read whatever the student writes


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("architecture", PACKABLE)
def test_a_packed_example_sees_no_other(architecture, eager):
    network = writers.model(architecture, **{"attn_implementation": "eager"} if eager else {})
    lengths, shapes = torch.tensor([12, 3, 4, 5, 2, 6]), []
    ids, mask = torch.randint(3, writers.SIZE, (6, 12)), torch.arange(12) < lengths[:, None]
    network.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))

    with packing(network.base_model):
        packed = network(input_ids=ids, attention_mask=mask.long(), use_cache=False).logits

    assert shapes == [(3, 12)]
    for row, own, length in zip(ids, packed, lengths):
        assert torch.allclose(own[:length], network(row[None, :length]).logits[0], atol=1e-4)


def test_only_completions_and_answers_are_scored():
    chat = [said("system", "be brief"), said("user", "a"), said("assistant", "bad"), said("user", "it")]
    chat.append(said("assistant", "好 🙂"))
    assert scored(writers.trainer("llama", [{"prompt": "the film:", "completion": " dull"}])) == [
        ("the film:", " dull<end>")
    ]
    assert scored(writers.trainer("llama", [{"text": "a great film"}])) == [("a", " great film<end>")]
    for row, answers in [
        ({"messages": chat}, "bad<end>好 🙂<end>"),
        ({"prompt": chat[:-1], "completion": chat[-1:]}, "好 🙂<end>"),
    ]:
        trainer = writers.trainer("llama", [row])
        whole = trainer.processing_class.apply_chat_template(chat, return_dict=True)["input_ids"]
        assert trainer.train_dataset[0]["input_ids"] == whole[:-1]  # the line break after the end is never written
        assert scored(trainer)[0][1] == answers


def test_the_turns_past_a_sliding_window_are_scored_up_to_the_longest_chat(monkeypatch):
    def answers():
        rows = [{"messages": [said("user", "it"), said("assistant", "bad")] * 6}]
        trainer = writers.trainer("mistral", rows, model=writers.model("mistral", sliding_window=32))
        return "".join(part for _, part in scored(trainer)).count("bad<end>")

    assert answers() == 6
    monkeypatch.setattr("hf_distill.serving.sequences.LONGEST_CHAT", 1)
    assert answers() == 2


def test_a_long_text_is_scored_once_in_windows():
    text = " ".join(each for each, _ in tiny.reviews(10))
    trainer = writers.trainer("llama", [{"text": text}], max_length=16)
    assert max(map(len, trainer.train_dataset["input_ids"])) == 16
    assert scored(trainer)[0][0] + "".join(part for _, part in scored(trainer)) == text + "<end>"


def test_the_stock_collator_and_tokenized_rows_give_the_same_loss():
    texts, tokenizer = [{"text": text} for text, _ in tiny.reviews(8)], writers.tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = "<pad>", "right"
    rows = [dict(tokenizer(row["text"] + "<end>")) for row in texts]
    stock = writers.trainer("llama", rows, data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False))
    assert tiny.loss(stock) == pytest.approx(tiny.loss(writers.trainer("llama", texts)), rel=1e-5)


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_on_policy_scores_the_students_own_greedy_text_without_a_hard_term(architecture):
    options = {"on_policy": 1.0, "sampling_temperature": 0.0, "max_new_tokens": 4, "temperature": T, "alpha": ALPHA}
    rows, values = writers.pairs(4), []
    student, teacher = writers.model(architecture), writers.teacher(architecture)
    for row in rows:
        prompt = torch.tensor([writers.tokenizer_for(student)(row["prompt"])["input_ids"]])
        text = student.generate(prompt, max_new_tokens=4, do_sample=False)
        given = {"input_ids": prompt, "decoder_input_ids": text} if architecture == "t5" else {"input_ids": text}
        start = 0 if architecture == "t5" else prompt.shape[1] - 1
        values.append(divergence("kl", *(each(**given).logits[0, start:-1] for each in (student, teacher))))

    trainer = writers.trained(architecture, rows, **options)

    assert tiny.logged(trainer) == [pytest.approx(ALPHA * torch.cat(values).mean().item(), rel=1e-3)]


def test_a_mixed_run_has_both_kinds_of_step_and_resumes_alike():
    options = {"on_policy": 0.5, "max_new_tokens": 3, "per_device_train_batch_size": 2}
    options |= {"save_strategy": "steps", "save_steps": 3}
    whole, resumed = writers.trained(**options), writers.trainer(**options)
    resumed.train("out/checkpoint-3")
    assert 0 < tiny.logged(whole, "hard_loss").count(0) < 8
    assert tiny.distance(whole, resumed) < 1e-6


def greedy(network, tokenizer, prompt, count):
    ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    return tokenizer.decode(network.generate(ids, max_new_tokens=count, do_sample=False)[0, ids.shape[1] :])


def test_the_teacher_completes_prompts_once():
    rows, teacher, calls = [{"prompt": row["prompt"]} for row in writers.pairs(4)], writers.teacher(), []
    expected = [(row["prompt"], greedy(teacher, writers.tokenizer(), row["prompt"], 5)) for row in rows]
    assert scored(writers.trainer("llama", rows, max_new_tokens=5)) == expected
    teacher.register_forward_pre_hook(lambda *_: calls.append(1))
    again = writers.trainer(
        "llama", writers.pairs(4), teacher_model=teacher, teacher_completions=True, max_new_tokens=5
    )
    assert (scored(again), calls) == (expected, [])


def test_a_checkpoints_own_generation_settings_are_not_used_and_are_kept():
    teacher, prompt = writers.teacher(), writers.pairs()[0]["prompt"]
    expected = greedy(teacher, writers.tokenizer(), prompt, 5)
    teacher.generation_config.bad_words_ids = banned = [[token] for token in range(3, writers.SIZE - 1)]
    assert greedy(teacher, writers.tokenizer(), prompt, 5) != expected

    trainer = writers.trainer("llama", [{"prompt": prompt}], teacher_model=teacher, max_new_tokens=5)
    assert scored(trainer) == [(prompt, expected)]
    assert teacher.generation_config.bad_words_ids == banned


def test_a_run_reports_that_its_student_has_another_tokenizer():
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in writers.pairs(60)))
    teacher = tiny.save(writers.teacher(vocab_size=300), "teacher", writers.tokenizer(300))
    options = {"max_steps": 1, "max_new_tokens": 3, "threads": 1, "baseline": False}
    result = distill(teacher, writers.save(writers.model(), "student"), "pairs.jsonl", "run", **options)
    assert any("another tokenizer" in note for note in json.loads(result.report_path.read_text())["notes"])


def test_a_teacher_with_another_tokenizer_teaches_by_its_text_and_says_so(capsys):
    other = writers.tokenizer(280)
    teacher = writers.teacher(vocab_size=280)
    trainer = writers.trained(teacher_model=teacher, teacher_processing_class=other, max_new_tokens=5)
    trainer.save_model("student")
    assert scored(trainer)[0][1] == greedy(teacher, other, writers.pairs()[0]["prompt"], 5)
    assert "another tokenizer" in capsys.readouterr().out
    assert read_manifest(Path("student"))["other_tokenizer"]
    assert "another tokenizer" in Path("student/README.md").read_text()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=tiny.NEEDS_A_GPU)])
def test_a_teacher_that_only_writes_leaves_the_device_to_the_student(device, monkeypatch):
    teacher, moved = writers.teacher(vocab_size=280), []
    monkeypatch.setattr(teacher, "cpu", lambda: moved.append(teacher.to("cpu")))
    options = {"teacher_processing_class": writers.tokenizer(280), "max_new_tokens": 2, "use_cpu": device == "cpu"}
    writers.trained(teacher_model=teacher, **options)
    assert (len(moved), teacher.device.type) == (1, "cpu")


def labelled(architecture="llama", rows=None, flags=(), **options):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows or writers.pairs()))
    teacher = writers.save(writers.teacher(architecture, **options), "teacher")
    main(["label", "--teacher", str(teacher), "--data", "rows.jsonl", "--output", "labelled.jsonl", *flags])
    return [json.loads(line) for line in Path("labelled.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(("architecture", "flags"), [("llama", []), ("t5", []), ("llama", ["--teacher_dtype", "fp16"])])
def test_stored_top_tokens_give_the_loss_with_the_rest_as_one_outcome(architecture, flags, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp32")
    rows = labelled(architecture, flags=flags)
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION")
    trainer = writers.trainer(
        architecture, rows, teacher_model=None, soft_label_column="soft_labels", alpha=1, temperature=1
    )
    q, p = (
        torch.cat([whole_logits(each, row)[0] for row in rows[:8]])[:, :size].softmax(-1)
        for each, size in ((trainer.model, None), (writers.teacher(architecture), len(trainer.processing_class)))
    )
    ids = p.topk(32).indices
    q, p = (torch.cat([top := each.gather(1, ids), 1 - top.sum(1, True)], 1) for each in (q, p))
    assert tiny.loss(trainer) == pytest.approx((p * (p / q).log()).sum(1).mean().item(), rel=2e-3)
    assert sum(len(json.dumps(row["soft_labels"])) for row in rows[:8]) / len(p) < 300


def test_a_run_learns_from_stored_tokens_without_the_teacher_and_refuses_changed_texts():
    rows = labelled(rows=writers.pairs(60))
    student, options = (
        writers.save(writers.model(), "student"),
        {"max_steps": 2, "threads": 1, "baseline": False, "logging_steps": 1},
    )
    result = distill(None, student, "labelled.jsonl", "run", **options)
    assert read_manifest(result.student_dir)["task"] == "causal-lm"
    assert "soft" in str(json.loads(result.report_path.read_text())["loss"]["terms"])
    with pytest.raises(DistillError, match="made for other tokens"):
        writers.trainer("llama", [rows[0] | {"completion": " no"}], teacher_model=None, soft_label_column="soft_labels")
    with pytest.raises(DistillError, match="another prompt than 'a plot'"):
        writers.trainer("llama", [rows[0] | {"prompt": "a plot"}], teacher_model=None, soft_label_column="soft_labels")


def test_stored_tokens_suit_a_chat_whose_keys_were_sorted_and_a_student_without_the_padding():
    rows = labelled(rows=writers.chats(4), vocab_size=writers.SIZE + 64)
    rows = json.loads(json.dumps(rows, sort_keys=True))
    assert tiny.loss(writers.trainer("llama", rows, teacher_model=None, soft_label_column="soft_labels")) > 0


def test_a_lora_student_trains_its_adapters_alone_and_is_saved_merged():
    peft = pytest.importorskip("peft")
    student = peft.get_peft_model(writers.model(), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    trainer = writers.trained(model=student, hidden_weight=0.1, learning_rate=0.5)
    trainer.save_model("student")

    saved, start, ids = AutoModelForCausalLM.from_pretrained("student"), writers.model(), torch.tensor([[5, 6, 7]])
    changed = {
        name.split(".")[-2] for name, each in saved.state_dict().items() if not each.equal(start.state_dict()[name])
    }
    assert changed == {"q_proj", "v_proj"}
    assert torch.allclose(saved(ids).logits, student.eval()(input_ids=ids).logits, atol=1e-4)


def test_a_run_with_lora_and_chats():
    Path("chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in writers.chats(80)))
    teacher = writers.save(writers.teacher(), "teacher")
    result = distill(teacher, None, "chats.jsonl", "run", student_layers=2, lora_rank=2, max_steps=2, threads=1)
    saved = AutoModelForCausalLM.from_pretrained(result.student_dir)
    assert saved.lm_head.weight.equal(writers.teacher().lm_head.weight)
    assert not saved.model.layers[0].mlp.up_proj.weight.equal(writers.teacher().model.layers[0].mlp.up_proj.weight)
    assert min(result.metrics["int8"][name] for name in ("first_token_ms", "tokens_per_second", "perplexity")) > 0


def test_a_subclass_maps_over_the_logits():
    class Confident(DistillationTrainer):
        terms = {"top": Term("label")}

        def extra_losses(self, context):
            return {
                "top": context.student.logits.map(lambda ours, theirs: (ours - theirs)[:, 0], context.teacher.logits)
            }

    trainer = writers.trained(kind=Confident)
    ours, theirs = (
        torch.cat([whole_logits(each, row)[0] for row in writers.pairs()])
        for each in (writers.model(), writers.teacher())
    )
    assert tiny.logged(trainer, "top_loss") == [pytest.approx((ours - theirs)[:, 0].mean().item(), abs=1e-3)]


def test_a_stream_of_texts_trains_like_the_same_rows_stored():
    rows = datasets.Dataset.from_list(writers.pairs())
    stream = writers.trained(train_dataset=rows.to_iterable_dataset(), max_steps=2)
    assert tiny.distance(stream, writers.trained(max_steps=2)) < 1e-6
    with pytest.raises(DistillError, match="Drop dataloader_num_workers"):
        writers.trainer(train_dataset=rows.to_iterable_dataset(), max_steps=2, dataloader_num_workers=1)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2", "t5", "bart"])
def test_make_student_keeps_the_decoders_first_and_last_layer(architecture):
    teacher = writers.teacher(architecture)
    student = make_student(teacher, 2)
    student.save_pretrained("student")
    loaded = type(teacher).from_pretrained("student").state_dict()
    for name, weight in loaded.items():
        is_second = "encoder." not in name and any(f"{stack}.1." in name for stack in ("h", "layers", "block"))
        source = name.replace(".1.", ".3.", 1) if is_second else name
        assert weight.equal(teacher.state_dict()[source]), name
    assert len(loaded) < len(teacher.state_dict())


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"messages": "hello"}], {}, "Cannot read the chat"),
        ([{"messages": [{"role": "user"}]}], {}, "'role' and a 'content'"),
        ([{"prompt": "a"}], {"teacher_model": None}, "No teacher model is there to complete"),
        ([{"input_ids": [5, 6], "position_ids": [0, 0]}], {}, "seem packed"),
        (None, {"on_policy": 0.5, "teacher_model": None}, "on_policy needs a teacher"),
        (None, {"on_policy": 2}, "share from 0 to 1"),
        (None, {"soft_loss": "dkd"}, "dkd"),
        (None, {"teacher_device": "nowhere"}, "teacher_device is 'nowhere'"),
    ],
)
def test_what_cannot_work_is_refused_before_training(rows, options, message):
    with pytest.raises(DistillError, match=message):
        writers.trainer("llama", rows, **options)


def test_each_window_and_a_shortened_prompt_keep_the_token_that_starts_a_text():
    tokenizer = writers.tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<open> $A", special_tokens=[("<open>", writers.OPEN)]
    )
    feeder = TASKS["causal-lm"].decoder(writers.model(), tokenizer, 16).feeder
    whole = tokenizer(text := " ".join(row["prompt"] for row in writers.pairs(4)))["input_ids"]
    lines = feeder.lines(Exchange(text, form=TEXT))
    assert {line.ids[0] for line in lines} == {writers.OPEN}
    assert max(map(len, lines)) == 16
    assert [token for line in lines for token in feeder.targets(line)] == [*whole[1:], writers.END]
    assert feeder.shortened(whole, 8) == [writers.OPEN, *whole[-7:]]


def test_a_base_student_stops_where_its_template_ends_a_turn():
    tokenizer = writers.tokenizer()
    tokenizer.eos_token = "<pad>"
    options = {"model": writers.model(eos_token_id=writers.PAD), "processing_class": tokenizer}
    trainer = writers.trainer("llama", writers.chats(), **options)
    assert trainer.model.generation_config.eos_token_id == [writers.PAD, writers.END]

    options |= {"model": None, "model_init": lambda trial: writers.model(eos_token_id=writers.PAD)}
    trainer = writers.trained("llama", writers.chats(), **options)
    assert trainer.model.generation_config.eos_token_id == [writers.PAD, writers.END]


def test_predictions_and_labels_line_up_as_in_transformers():
    trainer = writers.trainer()
    found = trainer.predict(datasets.Dataset.from_list(writers.pairs(1)))
    row = trainer.train_dataset[0]
    scored = torch.tensor(row["labels"][1:]) != -100
    expected = trainer.model(torch.tensor([row["input_ids"]])).logits[0, :-1].argmax(-1).where(scored, -100)
    assert (found.label_ids[0].tolist(), found.predictions[0, :-1].tolist()) == (row["labels"], expected.tolist())
    with pytest.raises(DistillError, match="likeliest tokens already"):
        writers.trainer(preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1))


def test_a_padding_token_that_was_added_leaves_the_logits_shared():
    tokenizer = writers.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    options = {"processing_class": tokenizer, "teacher_processing_class": writers.tokenizer()}
    assert tiny.logged(writers.trained(model=writers.model(vocab_size=len(tokenizer)), **options), "soft_loss")[0] > 0


def test_a_token_that_the_teacher_lacks_is_refused_where_a_row_holds_it():
    tokenizer = writers.tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<stop>"})
    options = {"processing_class": tokenizer, "teacher_processing_class": writers.tokenizer()}
    with pytest.raises(DistillError, match="'<stop>', a token of the student's that the teacher lacks"):
        writers.trainer(model=writers.model(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id), **options)


def test_the_teachers_completions_leave_no_answer_of_a_chat_to_the_data():
    turns = [writers.said("user", "was it"), writers.said("assistant", "dull")] * 2
    (row,) = writers.trainer("llama", [{"messages": turns}], teacher_completions=True, max_new_tokens=5).train_dataset
    opening = writers.tokenizer().apply_chat_template(turns[:-1], add_generation_prompt=True, return_dict=True)
    length = len(opening["input_ids"])
    assert row["labels"] == [-100] * length + row["input_ids"][length:]
    assert len(row["labels"]) > length


def test_the_teacher_samples_at_a_temperature_that_is_not_the_losss():
    def written(**temperatures):
        return scored(writers.trainer(teacher_completions=True, max_new_tokens=5, **temperatures))

    assert written(temperature=1) == written(temperature=4) != written(sampling_temperature=2.0)
    assert written(temperature=1, sampling_temperature=2.0) == written(temperature=4, sampling_temperature=2.0)


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_bf16_gives_nearly_the_losses_of_fp32(architecture):
    full, half = (writers.trained(architecture, max_steps=1, bf16=bf16) for bf16 in (False, True))
    for name in ("soft_loss", "hard_loss"):
        assert tiny.logged(half, name) == pytest.approx(tiny.logged(full, name), rel=0.03)
        assert tiny.logged(half, name) != tiny.logged(full, name)


@pytest.mark.parametrize("architecture", writers.ENCODER_DECODERS)
def test_an_encoder_is_cut_apart_from_its_decoder(architecture):
    teacher = writers.teacher(architecture, **{"encoder_layers": 4} if architecture == "bart" else {})
    student = make_student(teacher, 3, num_encoder_layers=2)
    for side, kept in (("get_encoder", [0, 3]), ("get_decoder", [0, 1, 3])):
        stacks = (getattr(each, side)() for each in (student, teacher))
        ours, theirs = (each.block if architecture == "t5" else each.layers for each in stacks)
        assert len(ours) == len(kept)
        for layer, source in zip(ours, kept):
            torch.testing.assert_close(layer.state_dict(), theirs[source].state_dict())


def test_references_under_another_name_are_not_passed_over():
    data = tiny.write_csv("a.csv", [(text, text) for text, _ in tiny.reviews(40)], header=("text", "german"))
    with pytest.raises(DistillError, match="could be in 'german'"):
        distill(writers.save(writers.teacher("t5"), "teacher"), None, data, "run", student_layers=1)


def test_writing_leaves_cudnns_attention_out_and_restores_it():
    teacher, seen = writers.teacher(), set()
    teacher.register_forward_pre_hook(lambda *_: seen.add(torch.backends.cuda.cudnn_sdp_enabled()))
    writers.trainer("llama", [{"prompt": "the film"}], teacher_model=teacher, max_new_tokens=2)
    assert (seen, torch.backends.cuda.cudnn_sdp_enabled()) == ({False}, True)

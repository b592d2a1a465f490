"""A language model in a whole run or command, where it meets code that all tasks share."""

import json
import math
from pathlib import Path

import datasets
import pytest
import sacrebleu
import transformers
import yaml
from transformers import AutoModelForCausalLM

from hf_distill import DistillError, distill, export_onnx
from hf_distill.cli import main
from hf_distill.data.exchanges import ExchangeColumns
from hf_distill.exchanges import REPLY, TEXT, Exchange
from hf_distill.inference import TorchPredictor
from hf_distill.serving.decoders.texts import Reading
from hf_distill.serving.manifest import INT8_FILE
from hf_distill.tasks import TASKS
from hf_distill.workflows import candidates
from hf_distill.workflows.flags import read_flags
from hf_distill.workflows.judged import JudgedTrainer
from hf_distill.workflows.loading import load
from hf_distill.workflows.preparation import prepared
from hf_distill.workflows.search import search
from hf_distill.workflows.starts import Shape, build_student
from tests import tiny, writers
from tests.writers import said


def test_teacher_epochs_fine_tune_a_language_model_before_it_teaches():
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in writers.pairs(60)))
    options = {"student_layers": 1, "teacher_epochs": 2, "teacher_learning_rate": 0.01, "baseline": False, "threads": 1}
    result = distill(writers.save(writers.teacher(), "teacher"), None, "pairs.jsonl", "run", max_steps=1, **options)
    tuned, student = map(AutoModelForCausalLM.from_pretrained, (result.teacher_dir, result.student_dir))
    assert not tuned.lm_head.weight.equal(writers.teacher().lm_head.weight)
    assert student.get_input_embeddings().weight.equal(tuned.get_input_embeddings().weight)

    replay = read_flags(["--config", "run/config.yaml", "--teacher", "run/teacher", "--output_dir", "cooler"])
    with prepared(replay) as (run, job):
        assert job.teacher.trained
        assert "learning_rate" in run.training

    config = search(1, teacher="teacher", data="pairs.jsonl", output_dir="search", max_steps=4, **options)
    with prepared(yaml.safe_load(config.read_text())) as (_, best):
        assert best.teacher.trained


def test_a_budget_and_a_search_plan_by_the_rows_that_long_texts_make(monkeypatch):
    texts = [" ".join(text for text, _ in tiny.reviews(12, seed)) for seed in range(30)]
    data = {"train": texts[:26], "validation": texts[26:28], "test": texts[28:]}
    options = {"teacher": writers.save(writers.teacher(), "teacher"), "max_length": 16, "threads": 1}
    options |= {"data": {name: datasets.Dataset.from_dict({"text": each}) for name, each in data.items()}}
    options |= {"num_train_epochs": 1, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    plans = []

    def stop(trainer, *_args, **_kwargs):
        plans.append((math.ceil(len(trainer.train_dataset) / 8), trainer.state.max_steps, trainer.state.global_step))
        assert bool(trainer.teachers.caches) == (len(plans) == 2)  # one epoch sees no row twice, but trials do
        raise KeyboardInterrupt

    monkeypatch.setattr(JudgedTrainer, "evaluate", stop)
    with pytest.raises(KeyboardInterrupt):
        distill(output_dir="run", max_size_mb=5, small_models=["none"], **options)
    with pytest.raises(KeyboardInterrupt):
        search(1, output_dir="search", student_layers=1, **options)
    epoch = plans[0][0]
    assert epoch > 20  # where the texts would make four steps
    assert plans == [(epoch, epoch, math.ceil(epoch / 4)), (epoch, int(0.3 * epoch), math.ceil(int(0.3 * epoch) / 3))]


def test_label_renders_a_chat_on_the_date_that_training_does():
    dated = writers.tokenizer()
    dated.chat_template = writers.TEMPLATE.replace("{{ message.content }}", "{{ strftime_now('%Y %j') }}")
    dated.chat_template = dated.chat_template.replace("<end>", "{{ message.content }}<end>")
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in writers.chats(4)[::2]))
    teacher = tiny.save(writers.teacher(), "teacher", dated)
    main(["label", "--teacher", str(teacher), "--data", "rows.jsonl", "--output", "labelled.jsonl"])
    rows = [json.loads(line) for line in Path("labelled.jsonl").read_text().splitlines()]
    trainer = writers.trainer(
        "llama", rows, teacher_model=None, soft_label_column="soft_labels", processing_class=dated
    )
    assert dated.decode(trainer.train_dataset[0]["input_ids"]).count("2025 001") == 2


def test_a_teacher_that_overflows_neither_labels_nor_writes():
    teacher = writers.teacher()
    teacher.model.norm.weight.data[0] = math.nan
    Path("rows.jsonl").write_text(json.dumps(writers.pairs()[0]))
    with pytest.raises(SystemExit, match="not finite"):
        main(["label", "--teacher", str(writers.save(teacher, "nan")), "--data", "rows.jsonl", "--output", "a.jsonl"])
    with pytest.raises(DistillError, match="not finite"):
        writers.trainer("llama", [{"prompt": "the film"}], teacher_model=teacher)
    assert not Path("a.jsonl").exists()


def written(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def job_of(data, architecture="llama", **options):
    teacher = writers.save(writers.teacher(architecture), "teacher")
    return prepared(
        {"teacher": teacher, "data": data, "output_dir": "run", "student_layers": 1, "threads": 1} | options
    )


@pytest.mark.parametrize("architecture", ["llama", "t5"])
@pytest.mark.parametrize("row", [{"prompt": "so"}, {"prompt": "so", "completion": " unchecked"}, {"text": "so"}])
def test_added_prompts_are_left_for_the_teacher_to_complete(architecture, row):
    data, more = written("pairs.jsonl", writers.pairs(60)), written("more.jsonl", [row])
    with job_of(data, architecture, unlabeled_data=more) as (_, job):
        assert job.lessons[len(job.splits.train) :].inputs() == [tuple(Exchange("so"))]


def test_added_texts_stay_texts_among_such_and_of_an_added_chat_only_the_teachers_answer_is_scored():
    text = tuple(Exchange("a long text", form=TEXT))
    assert ExchangeColumns.added_beside(text, text) == text
    chat = Exchange.of_chat(messages := writers.chats(2)[1]["messages"])
    added = Exchange(*ExchangeColumns.added_beside(tuple(chat), tuple(chat)))
    assert (added.messages, added.form, added.is_whole) == (messages[:-1], REPLY, False)


def test_bleu_counts_the_letters_of_thai_as_words():
    gold, wrong = "ฉันชอบกินข้าว", "ฉันชอบกินขนม"
    task = TASKS["seq2seq"]
    score = task.score([Reading([], [], 0, wrong)], [gold], [])["bleu"]
    assert 0.5 < score == pytest.approx(sacrebleu.corpus_bleu([wrong], [[gold]], tokenize="char").score / 100)


def test_a_test_chat_that_the_template_refuses_stops_a_run_at_its_start():
    picky = writers.tokenizer()
    picky.chat_template = "{% if messages[0].role == 'system' %}{{ raise_exception('No system.') }}{% endif %}"
    picky.chat_template += writers.TEMPLATE
    chats, odd = writers.chats(120), [said("system", "be brief"), said("user", "hi"), said("assistant", "ho")]
    Path("data").mkdir()
    written("data/train.jsonl", chats[:60])
    written("data/test.jsonl", [*chats[60:], {"messages": odd}])
    with pytest.raises(DistillError, match=r"No system.*starts 'system: be brief"):
        distill(tiny.save(writers.teacher(), "teacher", picky), None, "data", "run", student_layers=1, max_steps=1)
    assert not Path("run/student").exists()


def test_a_prompt_that_loses_its_start_counts_as_truncated_and_a_long_text_does_not():
    long = "the film was great " * 20
    rows = [Exchange(long, " good"), Exchange("so", long), Exchange(long, form=TEXT), Exchange("so", " good")]
    task, network = TASKS["causal-lm"], writers.model()
    predictor = TorchPredictor(task, network, writers.tokenizer(), task.decoder(network, writers.tokenizer(), 16))
    assert predictor.truncated_share(list(map(tuple, rows))) == 0.25


def test_accuracy_on_other_tokens_is_no_gate_and_a_report_says_so():
    teacher = tiny.save(writers.teacher(vocab_size=300), "teacher", writers.tokenizer(300))
    student, data = writers.save(writers.model(), "student"), written("pairs.jsonl", writers.pairs(8))
    command = ["report", "--teacher", str(teacher), "--student", str(student), "--data", data, "--output_dir", "out"]
    with pytest.raises(SystemExit, match="other tokens than the teacher"):
        main([*command, "--max_drop", "1"])
    with pytest.raises(DistillError, match="other tokens than the teacher"):
        distill(teacher, None, written("more.jsonl", writers.pairs(60)), "run", max_drop=1, small_models=[student])
    main([*command, "--threads", "1"])
    report = json.loads(Path("out/report.json").read_text())
    assert "do not compare across two tokenizers" in str(report["notes"])
    assert "bits per byte" in report["verdict"]
    assert {each["metric"] for each in report["differences"] if each["reference"] == "teacher"} == {"bits_per_byte"}


def test_a_context_ends_where_longrope_would_change_the_cached_keys():
    rope = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    sizes = {
        "hidden_size": 16,
        "num_attention_heads": 2,
        "num_hidden_layers": 1,
        "intermediate_size": 16,
        "vocab_size": 300,
    }
    lengths = {"max_position_embeddings": 64, "original_max_position_embeddings": 24}
    network = transformers.Phi3ForCausalLM(
        transformers.Phi3Config(rope_scaling=rope, pad_token_id=0, eos_token_id=1, **sizes, **lengths)
    )
    assert TASKS["causal-lm"].serving_settings(network, writers.tokenizer(), None)["context"] == 24


def test_training_prompts_alone_give_validation_rows_to_score_and_no_figure_of_fit():
    Path("data").mkdir()
    written("data/train.jsonl", [{"prompt": row["prompt"], "completion": ""} for row in writers.pairs(60)])
    written("data/validation.jsonl", [{"prompt": row["prompt"]} for row in writers.pairs(4, seed=1)])
    written("data/test.jsonl", writers.pairs(4, seed=2))
    options = {"max_new_tokens": 3, "max_steps": 1, "text_pair_column": "completion"}
    with job_of("data", **options) as (_, job):
        assert all(Exchange(*each).completion for each in job.splits.validation.inputs())
    result = distill("teacher", None, "data", "run", student_layers=1, threads=1, **options)
    assert json.loads(result.report_path.read_text())["training_rows"]["student_agreement"] is None


def test_the_default_epochs_count_the_rows_that_long_texts_make():
    texts = [{"text": " ".join(text for text, _ in tiny.reviews(30, seed))} for seed in range(100)]
    with job_of(written("texts.jsonl", texts), max_length=8, per_device_train_batch_size=1) as (run, job):
        build_student(run, job)
    assert run.args.num_train_epochs == 3  # one row for each text would make it 6


def test_a_budget_knows_about_how_large_a_language_models_file_will_be():
    teacher = writers.save(writers.teacher(width=512, layers=2), "teacher")
    expected = candidates._measures(load(teacher, TASKS["causal-lm"], "teacher"), Shape(2), None).megabytes
    assert expected == pytest.approx((export_onnx(teacher) / INT8_FILE).stat().st_size / 1e6, rel=0.04)


def test_a_student_with_recurrent_layers_is_refused_before_it_trains():
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in writers.pairs(40)))
    teacher = writers.save(writers.teacher("lfm2", layer_types=["conv", "full_attention"] * 2), "teacher")
    options = {"data": "pairs.jsonl", "output_dir": "run"}
    for layers, advice in ((1, "Keep 2 layers or more"), (2, "has recurrent layers")):
        with pytest.raises(DistillError, match=advice):
            distill(teacher, student_layers=layers, **options)

"""Zero-shot and several teachers, cascades, self-distillation, another column, and the search."""

import copy
import importlib
import json
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from transformers import AutoModelForSequenceClassification, GPT2Config, GPT2LMHeadModel, TrainerCallback, pipeline

from hf_distill import DistillError, distill, zero_shot_teacher
from hf_distill.classes import label_maps
from hf_distill.cli import main
from hf_distill.teachers.live import LiveTeacher
from hf_distill.workflows.judged import JudgedTrainer
from tests import tiny

ROWS = tiny.reviews(300, seed=11)
QUICK = {"data": "reviews.csv", "output_dir": "run", "threads": 1, "num_train_epochs": 1, "baseline": False}
NLI = ["contradiction", "entailment", "neutral"]


@pytest.fixture(autouse=True)
def _data(_isolated):
    tiny.write_csv("reviews.csv", ROWS)


def record(folder="run/student"):
    return json.loads(Path(folder, "distillation.json").read_text())


@pytest.mark.parametrize("architecture", ["bert", "distilbert"])
def test_a_zero_shot_teacher_scores_as_the_pipeline(architecture):
    tokenizer = tiny.tokenizer(kind=architecture.capitalize())
    folder = str(tiny.save(tiny.teacher(architecture, classes=NLI), "nli", tokenizer))
    texts, classes = [text for text, _ in ROWS[:4]], ["dull", "very great"]

    batch = tokenizer(texts, padding=True, return_tensors="pt")
    ours = zero_shot_teacher(folder, classes, "it was {}.")(batch["input_ids"], batch["attention_mask"])["logits"]

    theirs = pipeline("zero-shot-classification", model=folder)(texts, classes, hypothesis_template="it was {}.")
    expected = [[each["scores"][each["labels"].index(name)] for name in classes] for each in theirs]
    assert np.allclose(ours.softmax(1).detach(), expected, atol=1e-5)


def test_bart_takes_a_text_that_spells_its_end_token():
    nli, tokenizer = tiny.pooling_at_the_end("bart", classes=NLI), tiny.tokenizer(kind="DistilBert")
    teacher = zero_shot_teacher(nli, ["dull", "great"], "it was {}.", tokenizer)
    batch = tokenizer(texts := ["the [SEP] film", "the film was okay"], padding=True, return_tensors="pt")

    pairs = [tokenizer(text, "it was great.", return_tensors="pt") for text in texts]
    expected = torch.cat([nli(pair["input_ids"]).logits[:, 1] for pair in pairs])
    torch.testing.assert_close(teacher(batch["input_ids"], batch["attention_mask"])["logits"][:, 1], expected)


def test_a_second_teacher_with_unnamed_classes_in_another_order_is_refused(trained_teacher):
    second = AutoModelForSequenceClassification.from_pretrained(trained_teacher)
    second.config.update(label_maps(["LABEL_0", "LABEL_1", "LABEL_2"]))
    for each in second.classifier.parameters():
        each.data = each.data.roll(1, 0)
    with pytest.raises(DistillError, match=r"do not line up.* That is teacher 2: name its classes"):
        distill([trained_teacher, tiny.save(second, "second")], student_layers=1, **QUICK)


def test_the_order_of_the_classes_is_checked_where_only_the_test_rows_have_labels(trained_teacher):
    tiny.write_csv("data/train.csv", [row[:1] for row in tiny.reviews(40, seed=1)], ["text"])
    tiny.write_csv("data/test.csv", [(text, (tiny.CLASSES.index(name) + 1) % 3) for text, name in tiny.reviews(200)])
    with pytest.raises(DistillError, match="do not line up"):
        distill(trained_teacher, None, "data", "run", student_layers=1)


def test_a_zero_shot_run_needs_no_labels():
    tiny.save(tiny.teacher(classes=NLI), "nli")
    tiny.save(tiny.model().base_model, "base")
    given = {"class_names": ["dull", "great"], "hypothesis_template": "it was {}.", "label_column": "none"}
    result = distill("nli", "base", **QUICK, **given)
    assert record()["classes"] == ["dull", "great"]
    assert result.metrics["teacher"]["agreement"] == 1
    assert "with the hypotheses: it was dull.; it was great." in Path("run/student/README.md").read_text()


def test_ngrams_read_no_more_than_a_zero_shot_teacher_can():
    tiny.save(tiny.teacher(classes=NLI), "nli")
    tiny.write_csv("reviews.csv", [(f"{text} " * 9,) for text, _ in ROWS], ["text"])
    distill("nli", "ngrams", **QUICK, class_names=["dull", "great"], hypothesis_template="it was {}.")
    assert record()["serving"]["max_length"] == 64 - len(["it", "was", "dull", ".", "[SEP]"])


def test_several_teachers_of_other_families_each_have_a_cache(trained_teacher):
    other = tiny.tokenizer((*tiny.VOCABULARY[:5], *tiny.VOCABULARY[:4:-1]), kind="DistilBert")
    tiny.save(tiny.teacher("distilbert", classes=tiny.CLASSES[::-1]), "second", other)
    flags = "--teacher_weights 3 1 --student_layers 1 --data reviews.csv --num_train_epochs 1 --threads 1 --no_baseline"

    main(["run", "--teacher", str(trained_teacher), "second", *flags.split(), "--output_dir", "run"])

    assert [each["weight"] for each in record()["teachers"]] == [0.75, 0.25]
    assert len(list(Path("run/teacher_cache").glob("*.teacher-cache"))) == 2
    assert yaml.safe_load(Path("run/config.yaml").read_text())["teacher"] == [
        str(trained_teacher),
        str(Path("second").resolve()),
    ]


def test_a_cascade_teaches_each_model_by_the_one_before(trained_teacher, monkeypatch, capsys):
    depths, call = [], LiveTeacher.__call__
    monkeypatch.setattr(
        LiveTeacher,
        "__call__",
        lambda self, *given: depths.append(self.model.config.num_hidden_layers) or call(self, *given),
    )

    result = distill(
        trained_teacher, assistant_layers=[3, 2], student_layers=1, student_hidden_size=8, trim_vocabulary=True, **QUICK
    )

    assert list(dict.fromkeys(depths)) == [4, 3, 2]
    assert list(result.metrics) == ["teacher", "assistant_3", "assistant_2", "rival", "student", "int8"]
    assert capsys.readouterr().out.count("against the step before it") == 3
    assert record()["assistants"] == [3, 2]
    config = json.loads(Path("run/student/config.json").read_text())
    assert (config["hidden_size"], config["vocab_size"] <= len(tiny.VOCABULARY)) == (8, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher_weights": [1, 2]}, r"teacher_weights is \[1, 2\] for 1 teacher"),
        ({"assistant_layers": [2, 3]}, "Give each fewer"),
        ({"assistant_layers": [9]}, "Cannot cut 9 layers"),
        ({"hypothesis_template": "it is", "class_names": ["a", "b"]}, "Mark the class's place"),
        ({"hypothesis_template": "it is {}"}, "--class_names"),
        (
            {"hypothesis_template": "it is {}", "class_names": ["a", "b"], "student": "ngrams", "student_layers": None},
            "needs an NLI model",
        ),
        ({"teacher_ema": 0.9}, "would each teach"),
        ({"student": "ngrams"}, "Drop student_layers"),
    ],
)
def test_a_strategy_that_cannot_work_is_refused(trained_teacher, options, message):
    with pytest.raises(DistillError, match=message):
        distill(trained_teacher, **{"student_layers": 1, **QUICK, **options})
    assert not Path("run/student_checkpoints").exists()


def test_the_moving_average_follows_its_formula():
    steps = []

    class Watch(TrainerCallback):
        def on_step_end(self, *_args, model, **_kwargs):
            steps.append(model.classifier.weight.detach().clone())

    trainer = tiny.trained(teacher_model=None, teacher_ema=0.15, num_train_epochs=2, callbacks=[Watch()])

    after_one = 0.1 * tiny.model().classifier.weight + 0.9 * steps[0]
    assert torch.allclose(trainer.teacher_model.classifier.weight, 0.15 * after_one + 0.85 * steps[1], atol=1e-6)
    assert tiny.logged(trainer, "soft_loss")[0] == pytest.approx(0, abs=1e-5)
    assert not trainer.teachers.caches


def test_a_resumed_moving_average_ends_as_an_unbroken_one():
    options = {"teacher_model": None, "teacher_ema": 0.9, "num_train_epochs": 4, "save_strategy": "epoch"}
    whole, resumed = tiny.trained(**options), tiny.trainer(model=tiny.model(seed=9), **options)  # as a new head is
    resumed.train("out/checkpoint-2")
    assert tiny.distance(whole, resumed) < 1e-6


def test_a_run_distils_a_model_into_itself():
    result = distill(student=tiny.save(tiny.model().base_model, "base"), teacher_ema=0.99, **QUICK | {"baseline": True})
    assert list(result.metrics) == ["rival", "baseline", "student", "int8"]
    assert "a moving average of itself" in Path("run/student/README.md").read_text()


def test_the_teacher_reads_its_own_column():
    others = [text for text, _ in tiny.reviews(16, seed=5)]
    trainer = tiny.trainer(
        teacher_text_column="other",
        teacher_processing_class=tiny.tokenizer(),
        train_dataset=tiny.dataset().add_column("other", others),
    )
    expected = tiny.teacher().eval()(**tiny.tokenizer()(others, padding=True, return_tensors="pt")).logits
    batch = trainer.data_collator([{k: v for k, v in row.items() if k != "text"} for row in trainer.train_dataset])
    assert torch.allclose(trainer.teacher_outputs(batch).logits, expected, atol=1e-5)
    with pytest.raises(DistillError, match="whose tokens cannot be compared"):
        tiny.trained(teacher_text_column="text", teacher_processing_class=tiny.tokenizer(), hidden_weight=1)


def run_recipe(name, monkeypatch, *flags):
    monkeypatch.setattr("sys.argv", [name, *map(str, flags), "--output_dir", "run"])
    importlib.import_module(f"recipes.{name}").main()


def test_the_recipe_across_languages(monkeypatch, capsys):
    tiny.save(tiny.model().base_model, "embedder")
    for split in ("train", "test"):
        tiny.write_csv(f"pairs/{split}.csv", [(text, text) for text, _ in ROWS[:20]], ("en", "de"))
    run_recipe(
        "across_languages", monkeypatch, "--teacher", "embedder", "--data", "pairs", "--layers", 2, "--epochs", 1
    )
    assert "the translation of 100.0% of 20 test rows" in capsys.readouterr().out


def test_the_recipe_across_modalities(monkeypatch, capsys):
    tiny.save(tiny.model().base_model, "embedder")
    images = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")] * 8
    rows = datasets.Dataset.from_dict({"img": images, "label": [0, 1] * 8})
    for split in ("train", "test"):
        rows.cast_column("label", datasets.ClassLabel(names=["dull", "great"])).to_parquet(f"images/{split}.parquet")
    run_recipe(
        "across_modalities", monkeypatch, "--teacher", "embedder", "--width", 16, "--data", "images", "--epochs", 60
    )
    assert "16 test images: 100.00%" in capsys.readouterr().out


def test_the_recipe_without_data_balances_what_it_generates(trained_teacher, monkeypatch):
    config = GPT2Config(vocab_size=len(tiny.VOCABULARY), n_layer=1, n_embd=8, n_head=1, bos_token_id=2, eos_token_id=3)
    tiny.save(GPT2LMHeadModel(config), "writer")
    monkeypatch.setattr("recipes.data_free.NEW_TOKENS", 5)
    tiny.write_csv("scored.csv", ROWS, ("sentence", "label"))
    flags = ["--generator", "writer", "--texts", 400, "--prompts", "dull", "okay", "great", "--data", "scored.csv"]
    run_recipe("data_free", monkeypatch, "--teacher", trained_teacher, *flags, "--threads", 1, "--max_steps", 2)

    texts = list(datasets.Dataset.from_parquet(str(*Path("run").glob("generated-*.parquet")))["sentence"])
    labels = [each["label"] for each in pipeline("text-classification", model=str(trained_teacher))(texts)]
    assert {labels.count(name) for name in tiny.CLASSES} == {len(texts) // 3}
    report = json.loads(Path("run/report.json").read_text())
    assert (report["measure"], report["test_rows"]) == ("accuracy", len(ROWS))


def test_a_search_runs_the_teacher_once_resumes_and_is_replayed(monkeypatch):
    teacher = tiny.save(tiny.teacher(), "teacher")  # a poor one, so that the trials differ
    taught, tried, call, evaluate = [], [], LiveTeacher.__call__, JudgedTrainer.evaluate
    monkeypatch.setattr(
        LiveTeacher,
        "__call__",
        lambda self, batch, names: taught.append(len(batch["input_ids"])) or call(self, batch, names),
    )

    def watched(self, *args, **kwargs):
        if len(tried) == 7:
            tried.append(None)
            raise KeyboardInterrupt
        metrics = evaluate(self, *args, **kwargs)
        tried.append((copy.copy(self.args), self.state.global_step, metrics["eval_accuracy"]))
        return metrics

    command = [
        "search",
        "--teacher",
        str(teacher),
        "--student_layers",
        "1",
        "--data",
        "reviews.csv",
        "--trials",
        "8",
    ]
    command += [
        "--num_train_epochs",
        "8",
        "--learning_rate",
        "2e-3",
        "--losses",
        "cosine=1",
        "--threads",
        "1",
        "--output_dir",
        "tuned",
        "--no_baseline",
    ]
    with monkeypatch.context() as patch:
        patch.setattr(JudgedTrainer, "evaluate", watched)
        with pytest.raises(SystemExit):
            main(command)
        main(command)

    scores = [each for each in tried if each]
    whole = [each for each in scores if each[1] == each[0].max_steps]
    best, config = max(whole, key=lambda each: each[2])[0], yaml.safe_load(Path("tuned/config.yaml").read_text())
    assert len({args.learning_rate for args, _, _ in scores}) == 9  # with the one that was killed
    assert len(whole) < 8
    assert (scores[0][0].temperature, scores[0][0].alpha) == (4, 0.7)
    for name in ("temperature", "alpha", "learning_rate", "hidden_weight", "losses"):
        assert config[name] == getattr(best, name)

    main(["run", "--config", "tuned/config.yaml"])
    assert record("tuned/best/student")["settings"]["temperature"] == best.temperature
    assert sum(taught) == record("tuned/best/student")["data"]["rows"]
    assert 20 * best.max_steps <= 6 * record("tuned/best/student")["steps"]

"""Pushes by the real client, to the stand-in on loopback."""

import json
import sys
from pathlib import Path

import pytest
import safetensors.torch
import transformers
from huggingface_hub import ModelCard

from hf_distill import DistillError, Predictor, distill, export_onnx
from hf_distill.cli import main
from hf_distill.compat import TRANSFORMERS_5
from hf_distill.serving.manifest import read_manifest, write_manifest
from tests import every_task, tiny

TOKENIZER = {
    "tokenizer.json",
    "tokenizer_config.json",
    *(() if TRANSFORMERS_5 else ("vocab.txt", "special_tokens_map.json")),
}
STUDENT = {"README.md", "distillation.json", "config.json", "model.safetensors", *TOKENIZER}
ONNX = {"onnx/model.onnx", "onnx/model_quantized.onnx"}


def assert_nothing_private(files, *texts):
    private = ["hf_secret", "hf_from_the_environment", str(Path.cwd().parent), sys.prefix, str(tiny.ROOT), *texts]
    assert [(name, text) for name, content in files.items() for text in private if text.encode() in content] == []


def test_a_push_holds_the_students_files_and_nothing_else(hub):
    teacher = hub.host("tester/big", tiny.save(tiny.teacher(), "teacher"))
    trainer = tiny.trained(
        model=tiny.save(tiny.model(), Path("start").resolve()),
        processing_class=None,
        teacher_model="tester/big",
        output_dir=str(Path("small").resolve()),
        hidden_weight=0.5,
        temperature=3,
        save_strategy="epoch",
        hub_token="hf_secret",
    )
    Path("small/customers.csv").write_text("private")

    trainer.push_to_hub()

    pushed = hub.repositories["tester/small"]
    assert pushed.private is True
    assert pushed.files.keys() == STUDENT | ONNX
    assert_nothing_private(pushed.files, *tiny.dataset()["text"])
    assert safetensors.torch.load(pushed.files["model.safetensors"]).keys() == tiny.model().state_dict().keys()
    lineage = json.loads(pushed.files["distillation.json"])
    assert (lineage["format_version"], lineage["seed"], lineage["data"]["rows"]) == (1, 42, 16)
    assert (lineage["teachers"][0]["name"], lineage["teachers"][0]["revision"]) == ("tester/big", teacher.sha)
    assert lineage["versions"]["transformers"] == transformers.__version__
    assert Predictor.from_pretrained("tester/small")(["the film"])[0]["label"] in tiny.CLASSES

    trainer.push_to_hub(onnx=False, blocking=False, tags="news", license="mit", tasks="text-classification").result()

    assert pushed.files.keys() == STUDENT
    card = ModelCard(pushed.files["README.md"].decode())
    assert (card.data.base_model, card.data.license) == ("tester/big", "mit")
    assert card.data.tags == ["hf_distill", "distillation", "news"]
    assert all(text in card.text for text in ("| temperature | 3.0 |", "| alpha | 0.7 |", 'model="tester/small"'))


def test_pushes_during_training_are_staged_too_and_public_is_a_choice(hub):
    options = {"push_to_hub": True, "hub_model_id": "team/student", "hub_private_repo": False}
    tiny.trained(hidden_weight=1, save_strategy="epoch", num_train_epochs=2, **options)
    pushed = hub.repositories["team/student"]
    assert pushed.private is False
    assert len(pushed.uploads) == 2
    assert all(upload <= STUDENT for upload in pushed.uploads)
    assert safetensors.torch.load(pushed.files["model.safetensors"]).keys() == tiny.model().state_dict().keys()


def test_a_failed_push_neither_ends_the_training_nor_loses_the_student(hub, caplog):
    hub.refused_paths = "commit"
    trainer = tiny.trained(push_to_hub=True, save_strategy="epoch", num_train_epochs=3)
    assert trainer.state.global_step == 3
    assert "training goes on" in caplog.text
    with pytest.raises(DistillError, match="upload to 'tester/out' failed"):
        trainer.push_to_hub(onnx=False)
    assert Path("out/model.safetensors").exists()


def test_the_revision_is_the_one_that_was_loaded_or_unknown(hub):
    hub.host("tester/moving", tiny.save(tiny.teacher(), "first"))
    old = transformers.AutoModelForSequenceClassification.from_pretrained("tester/moving")
    first, second = (
        hub.repositories["tester/moving"].sha,
        hub.host("tester/moving", tiny.save(tiny.model(), "next")).sha,
    )
    new, before = (tiny.trainer(teacher_model=each).lineage()["teachers"][0] for each in ("tester/moving", old))
    assert (new["revision"], before["revision"]) == (second, None if TRANSFORMERS_5 else first)


def test_a_run_pushes_once_and_a_failed_push_can_be_retried(hub):
    hub.host("tester/base", tiny.save(tiny.model().base_model, "base"))
    rows = tiny.reviews(80)
    options = {"teacher": "tester/base", "student_layers": 1, "data": tiny.write_csv("reviews.csv", rows).resolve()}
    options |= {"output_dir": Path("run").resolve(), "push_to_hub": True, "hub_token": "hf_secret", "threads": 1}
    options["hub_revision"] = "staging"

    hub.refused_paths = "create"
    with pytest.raises(DistillError, match="Cannot create or reach"):
        distill(**options)
    assert not Path("run/teacher").exists()

    hub.refused_paths = "commit"
    with pytest.raises(DistillError, match=r"retry with `hf-distill push .*student tester/run --revision staging`"):
        distill(**options)
    assert not any(b"hf_secret" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())

    hub.refused_paths = None
    Path("run/student/scratch.txt").write_text("private")
    main(["push", "run/student", "tester/run", "--revision", "staging"])
    pushed = hub.repositories["tester/run"]
    assert (pushed.private, pushed.last_branch, pushed.uploads) == (True, "staging", [STUDENT | ONNX])
    assert_nothing_private(pushed.files, *(text for text, _ in rows))
    card = ModelCard(pushed.files["README.md"].decode())
    assert card.data.base_model == "tester/base"
    assert all(text in card.text for text in ("a fine-tuned copy of", "| int8 student |", "Predictor"))

    result = distill(**options, onnx=False, hub_model_id="plain")  # the run is unfinished until it has pushed
    assert hub.repositories[result.repo_id].uploads == [STUDENT]
    card = ModelCard(hub.repositories[result.repo_id].files["README.md"].decode())
    assert "onnx" not in card.data.tags
    assert "Predictor" not in card.text


def test_a_push_takes_the_users_own_card_and_leaves_nothing_of_an_earlier_student(hub):
    trainer = tiny.trained(output_dir="small")
    trainer.push_to_hub(onnx=False)
    files = hub.repositories["tester/small"].files
    files |= {"added_tokens.json": b"{}", "chat_template.jinja": b"old", "LICENSE": b"mine"}
    Path("small/README.md").write_text("Mine")

    trainer.push_to_hub(onnx=False)

    assert files.keys() == STUDENT | {"LICENSE"}
    assert files["README.md"] == b"Mine"


def test_class_names_stay_text_in_the_card_and_a_readme_of_the_users_is_kept():
    names = ["<script>x</script>", "a|b\n# c", "[link](https://example.org)"]
    trainer = tiny.trainer(model=tiny.model(classes=names), teacher_model=tiny.teacher(classes=names))
    trainer.save_model("student")
    expected = r"Classes: \<script\>x\</script\>, a\|b \# c, \[link\](https\://example.org)."
    assert expected in Path("student/README.md").read_text()
    Path("student/README.md").write_text("Mine")
    trainer.save_model("student")
    assert Path("student/README.md").read_text() == "Mine"


def test_the_trainer_pushes_the_export_that_was_tuned_unless_it_is_stale(hub):
    trainer = tiny.trained()
    trainer.save_model()
    export_onnx("out", max_length=9)
    trainer.push_to_hub()
    pushed = hub.repositories["tester/out"].files
    assert pushed["onnx/model_quantized.onnx"] == Path("out/onnx/model_quantized.onnx").read_bytes()
    assert Predictor.from_pretrained("tester/out").settings["max_length"] == 9

    trainer.model.classifier.bias.data[0] = 50
    trainer.push_to_hub()
    assert Predictor.from_pretrained("tester/out")(["great"])[0]["label"] == tiny.CLASSES[0]


def test_push_refuses_an_export_of_other_weights_and_a_new_export_drops_the_old_figures(hub, trained_teacher):
    data = tiny.write_csv("reviews.csv", tiny.reviews(80))
    student = distill(trained_teacher, None, data, "run", student_layers=1, max_steps=1, threads=1).student_dir
    assert "times as fast" in (student / "README.md").read_text()
    tiny.model(layers=1).save_pretrained(student)
    with pytest.raises(SystemExit, match="exported from other weights"):
        main(["push", str(student), "small"])
    assert not hub.repositories

    main(["export", str(student), "--overwrite"])
    main(["push", str(student), "small"])
    assert b"times as fast" not in hub.repositories["tester/small"].files["README.md"]


def test_a_pushed_student_is_reported_on_and_exported_as_its_folder_is(hub, capsys):
    teacher, data = every_task.saved_teacher("multi-label"), every_task.write("multi-label")
    options = {"student_layers": 1, "max_steps": 2, "max_length": 9, "threads": 1, "baseline": False}
    distill(teacher, None, data, "run", push_to_hub=True, **options)
    record = read_manifest(Path("run/student"))["serving"]

    main(["report", "--teacher", str(teacher), "--student", "tester/run", "--data", str(data), "--output_dir", "out"])
    assert "Exporting the student" not in capsys.readouterr().out
    assert json.loads(Path("out/report.json").read_text())["truncated"]["max_length"] == 9
    again = read_manifest(export_onnx("tester/run", "again"))["serving"]
    assert (again["max_length"], again["thresholds"]) == (9, record["thresholds"])


@pytest.mark.parametrize("data", ["data", "data/test.jsonl"])
def test_a_report_gives_the_student_the_thresholds_of_its_export_and_the_teacher_its_own(data):
    teacher = every_task.saved_teacher("multi-label")
    student = export_onnx(every_task.saved_teacher("multi-label", "student"))
    record = read_manifest(student)
    record["serving"]["thresholds"] = [1.1] * len(tiny.CLASSES)  # so it names no label at all
    write_manifest(student, record)
    Path("data").mkdir()
    for seed, name in enumerate(("validation", "test")):
        every_task.write("multi-label", path=f"data/{name}.jsonl", seed=seed)
    main(["report", "--teacher", str(teacher), "--student", str(student), "--data", data, "--output_dir", "out"])
    assert ("tuned on the test rows" in Path("out/report.json").read_text()) == (data != "data")
    scores = {
        each["key"]: each["metrics"]["micro_f1"] for each in json.loads(Path("out/report.json").read_text())["models"]
    }
    assert scores["teacher"] > 0 == scores["student"] == scores["int8"]


def test_a_push_holds_the_files_that_other_kinds_of_tokenizer_read(hub):
    kinds = ("Phobert", "Luke", "RemBert", "GPT2", "XLMRoberta", "T5", "DebertaV2")
    files = {name for kind in kinds for name in getattr(transformers, f"{kind}Tokenizer").vocab_files_names.values()}
    tiny.trained().save_model()
    for name in files:
        Path("out", name).touch()
    main(["push", "out", "copy"])
    assert {"bpe.codes", "entity_vocab.json"} <= files <= hub.repositories["tester/copy"].files.keys()


def test_a_students_own_code_is_pushed_whatever_its_files_are_named(hub):
    folder = tiny.save(tiny.model(), "own")
    (folder / "base.py").write_text("from transformers import BertForSequenceClassification as Base\n")
    (folder / "modeling.py").write_text("from .base import Base\n\nclass Own(Base):\n    pass\n")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"auto_map": {"AutoModelForSequenceClassification": "modeling.Own"}})
    )
    loader = transformers.AutoModelForSequenceClassification
    trainer = tiny.trained(model=loader.from_pretrained(folder, trust_remote_code=True))
    trainer.push_to_hub()
    assert hub.repositories["tester/out"].files.keys() == STUDENT | ONNX | {"modeling.py", "base.py"}

    Path("out/my_script.py").write_text("secret = 1")
    main(["push", "out", "copy"])
    assert "my_script.py" not in hub.repositories["tester/copy"].files
    assert type(loader.from_pretrained("tester/copy", trust_remote_code=True)).__name__ == "Own"

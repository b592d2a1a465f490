"""The recipe as typed. The stand-in for the Hub serves tiny models under the real names."""

import csv
import json
import runpy
import sys
from collections import Counter
from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import BertForPreTraining

from hf_distill.hardware import usable_cores
from hf_distill.workflows.run import Run
from tests import tiny

RECIPE = tiny.ROOT / "recipes/bert_to_rbt3.py"
TASK_RECIPES = sorted(each for each in RECIPE.parent.glob("*.py") if "run_recipe(" in each.read_text(encoding="utf-8"))
RESULT = Path("runs/bert_to_rbt3/student")
with (RECIPE.parent / "data/headlines_zh.csv").open(encoding="utf-8") as file:
    HEADLINES = list(csv.DictReader(file))
VOCABULARY = (*tiny.VOCABULARY, *sorted({c for row in HEADLINES for c in row["text"] if not c.isascii()}))


def pretrained(layers):
    return BertForPreTraining(tiny.model(layers=layers, classes=2, spread=0.02, vocab_size=len(VOCABULARY)).config)


@pytest.fixture(autouse=True)
def _teacher(hub):
    folder = tiny.save(pretrained(4), "teacher", tiny.tokenizer(VOCABULARY, do_lower_case=False))
    hub.host("google-bert/bert-base-chinese", folder)


def run_in_process(monkeypatch, *flags):
    monkeypatch.setattr(sys, "argv", [str(RECIPE), "--threads", "1", "--teacher_epochs", "1", *flags])
    runpy.run_path(str(RECIPE), run_name="__main__")


def test_the_headlines_are_distinct_and_balanced():
    assert len({row["text"] for row in HEADLINES}) == 1000
    assert list(Counter(row["label"] for row in HEADLINES).values()) == [100] * 10


def test_under_accelerate_it_uses_every_core_and_says_when_it_cuts_the_student():
    output = tiny.python("-m", "accelerate.commands.launch", RECIPE, "--teacher_epochs", "1", "--max_steps", "5").stdout
    assert f"of {usable_cores()} thread(s)" in output
    before, after = output.split("\nint8 student")
    for text in (before, after, (RESULT / "README.md").read_text()):
        assert "hfl/rbt3 could not be downloaded" in text
        assert "model-written" in text
    lineage = json.loads((RESULT / "distillation.json").read_text())
    assert [lineage["settings"][name] for name in ("temperature", "alpha", "hidden_weight")] == [4, 0.7, 0.5]
    assert (lineage["student"]["layers"], len(lineage["classes"])) == (3, 10)


def test_rbt3_loads_from_a_pickled_checkpoint_with_a_lower_casing_tokenizer(monkeypatch, capsys):
    folder, student = Path("hfl/rbt3"), pretrained(3)
    student.config.save_pretrained(folder)
    torch.save(student.state_dict(), folder / "pytorch_model.bin")
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY), encoding="utf-8")

    run_in_process(monkeypatch, "--max_steps", "1", "--learning_rate", "0", "--temperature", "2")

    assert "could not be downloaded" not in capsys.readouterr().out
    name = "bert.encoder.layer.2.output.dense.weight"
    assert torch.equal(safetensors.torch.load_file(RESULT / "model.safetensors")[name], student.state_dict()[name])
    assert json.loads((RESULT / "distillation.json").read_text())["settings"]["temperature"] == 2


def test_a_student_that_the_user_named_is_never_swapped(monkeypatch):
    with pytest.raises(SystemExit, match="Cannot load 'hfl/rbt3'"):
        run_in_process(monkeypatch, "--student", "hfl/rbt3")


@pytest.mark.parametrize("recipe", TASK_RECIPES, ids=lambda path: path.stem)
def test_each_tasks_recipe_gives_settings_that_a_run_takes_and_flags_win(recipe, monkeypatch):
    runs = []
    monkeypatch.setattr("hf_distill.workflows.distill.distill", lambda **given: runs.append(Run(given)))
    monkeypatch.setattr(sys, "argv", [str(recipe), "--data", "mine"])
    runpy.run_path(str(recipe), run_name="__main__")
    assert (runs[0].settings.data, runs[0].folder.root) == ("mine", Path("runs", recipe.stem))

import dataclasses
import json
import re
from pathlib import Path

import pytest
from transformers import HfArgumentParser, TrainingArguments

from hf_distill import DistillationArguments, DistillError
from hf_distill.workflows.config import as_automatic, write_config
from hf_distill.workflows.flags import read_flags
from hf_distill.workflows.run import Run
from tests import tiny


def test_defaults_are_the_documented_ones_and_inherited_ones_are_left_alone():
    ours, stock = DistillationArguments("out").to_dict(), TrainingArguments("out").to_dict()
    names = ("temperature", "alpha", "hidden_weight", "layer_map", "teacher_cache")
    assert [ours[name] for name in names] == [4.0, 0.7, 0.0, "uniform", "auto"]
    assert [name for name in stock if ours[name] != stock[name] and name != "logging_dir"] == []


def test_settings_survive_to_dict_replace_and_the_parser():
    flags = ["--output_dir", "out", "--alpha", "0.9", "--layer_map", "1:2,2:4", "--teacher_weights", "1", "3"]
    (args,) = HfArgumentParser(DistillationArguments).parse_args_into_dataclasses(flags)
    values = json.loads(dataclasses.replace(args, seed=1).to_json_string())
    assert (values["alpha"], values["layer_map"], values["teacher_weights"]) == (0.9, [[1, 2], [2, 4]], [1.0, 3.0])


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": 0},
        {"temperature": float("nan")},
        {"alpha": 1.5},
        {"alpha": "high"},
        {"hidden_weight": -1},
        {"layer_map": "first"},
        {"layer_map": "1:2,3"},
        {"layer_map": [1, 2]},
        {"layer_map": []},
        {"teacher_cache": "yes"},
        {"teacher_weights": [1, -1]},
        {"max_length": 1},
        {"hub_strategy": "checkpoint"},
    ],
)
def test_a_bad_value_is_refused_by_name(setting):
    with pytest.raises(DistillError, match=next(iter(setting))):
        DistillationArguments("out", **setting)


def test_flags_override_a_config_and_nothing_else_is_set():
    Path("run.yaml").write_text("alpha: 0.5\nlearning_rate: 1e-4\nteacher_cache: off\nseed: 3\n")
    settings = read_flags(["--config", "run.yaml", "--alpha", "0.2", "--bf16", "false", "--no_onnx"])
    expected = {"alpha": 0.2, "learning_rate": 1e-4, "teacher_cache": "off", "seed": 3, "bf16": False, "onnx": False}
    assert settings == expected


@pytest.mark.parametrize("name", ["run.yaml", "run.json"])
def test_a_config_is_read_as_its_flags_would_be(name):
    yaml = "class_names: [no, yes]\nnotes: My data\nsave_strategy: no\nlayer_map: [[1, 2], [2, 4]]\nthreads: null\n"
    expected = {"class_names": ["no", "yes"], "notes": ["My data"], "save_strategy": "no", "layer_map": "1:2,2:4"}
    Path(name).write_text(yaml if name == "run.yaml" else json.dumps(expected | {"layer_map": [[1, 2], [2, 4]]}))
    assert read_flags(["--config", name]) == expected


def test_a_replay_neither_pushes_nor_keeps_what_its_flags_outdate():
    settings = {"data": "a/b", "student_layers": 3, "notes": ["About a/b."], "onnx": False}
    write_config(Path("run.yaml"), settings | {"push_to_hub": True, "overwrite": True, "teacher": object()})
    assert read_flags(["--config", "run.yaml"]) == settings
    assert read_flags(["--config", "run.yaml", "--student", "c/d"]) == {"data": "a/b", "student": "c/d", "onnx": False}


@pytest.mark.parametrize(
    ("flags", "rate", "automatic"),
    [
        (["--alpha", "1"], 5e-5, ["learning_rate=5e-05", "balance_losses=True", "layer_map=1:2,2:4"]),
        (["--data", "a.csv", "--layer_map", "1:2,2:4"], 5e-5, ["learning_rate=5e-05", "balance_losses=True"]),
        (["--layer_map", "last"], None, None),
        (["--hidden_loss", "cosine"], None, None),
        (["--student_layers", "6"], None, None),
        (["--teacher", "c/d"], None, None),
        (["--data", "more.csv"], None, None),
        (["--label_column", "topic"], None, None),
    ],
)
def test_a_replay_keeps_its_runs_choices_only_for_the_same_models_and_data(flags, rate, automatic):
    chosen = {"learning_rate": 5e-5, "seed": 42, "balance_losses": True, "layer_map": [[1, 2], [2, 4]]}
    users = {"data": tiny.write_csv("a.csv", []), "student_layers": 3, "temperature": 2}
    write_config(Path("run.yaml"), users | chosen | {"automatic": as_automatic(chosen), "seed": 7})  # as if edited
    settings = read_flags(["--config", "run.yaml", *flags])
    assert (settings["temperature"], settings["seed"]) == (2, 7)
    assert (settings.get("learning_rate"), settings.get("automatic")) == (rate, automatic)


@pytest.mark.parametrize(
    ("edit", "kept"),
    [("seed: 7", {"learning_rate", "alpha"}), ("student_layers: 6", set()), ("hidden_weight: 0", {"alpha"})],
)
def test_an_edited_config_keeps_only_the_choices_that_still_hold(edit, kept):
    chosen = {"learning_rate": 3e-4, "hidden_weight": 200.0, "alpha": 0.9, "task": "regression"}
    users = {"student_layers": 3, "trim_vocabulary": True, "assistant_layers": [8, 6], "teacher": ["a/b"]}
    write_config(Path("run.yaml"), users | chosen | {"automatic": as_automatic(chosen)})
    with open("run.yaml", "a") as file:
        file.write(edit)
    assert read_flags(["--config", "run.yaml"]).keys() & {"learning_rate", "alpha"} == kept


def test_a_flag_that_repeats_the_configs_value_drops_nothing():
    settings = {"teacher": ["a/b", "c/d"], "teacher_weights": [2, 1], "student": "e/f", "student_layers": 3}
    write_config(Path("run.yaml"), settings)
    assert read_flags(["--config", "run.yaml", "--student", "e/f", "--teacher", "a/b", "c/d"]) == settings


def test_a_config_replays_nested_values_from_another_folder(monkeypatch):
    nested = {"lr_scheduler_kwargs": {"min_lr": 1e-6}, "report_to": ["tensorboard", "wandb"]}
    write_config(Path("run.yaml"), nested | {"data": {"train": tiny.write_csv("a.csv", [])}, "output_dir": "out"})
    here = Path.cwd()
    monkeypatch.chdir("..")
    settings = read_flags(["--config", str(here / "run.yaml")])
    assert settings.pop("report_to") == nested["report_to"]
    assert settings.pop("data") == {"train": str(here / "a.csv")}
    assert settings["output_dir"] == str(here / "out")
    assert tiny.arguments(**settings).lr_scheduler_kwargs == {"min_lr": 1e-6}


def test_a_precision_that_the_launcher_would_overrule_is_refused(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    with pytest.raises(DistillError, match="--mixed_precision no"):
        Run({"teacher": "a/b", "student_layers": 1, "data": "a.csv", "output_dir": "out", "bf16": False})


def test_the_list_of_commands_waits_for_no_large_library():
    imports = tiny.python("-X", "importtime", "-m", "hf_distill", "--help").stderr
    assert {"hf_distill", "numpy", "torch", "onnxruntime"} & set(imports.split()) == {"hf_distill"}


def test_help_shows_our_settings(capsys):
    with pytest.raises(SystemExit, match="0"):
        read_flags(["--help"])
    assert {"--temperature", "--student_layers", "--output_dir"} <= set(re.findall(r"--\w+", capsys.readouterr().out))

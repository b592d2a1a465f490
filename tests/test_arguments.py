import dataclasses
import json
import re
from pathlib import Path

import pytest
from transformers import HfArgumentParser, TrainingArguments

from hf_distill import DistillationArguments, DistillError
from hf_distill.workflows.flags import as_automatic, read_flags, write_config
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
        (["--data", "a.csv", "--layer_map", "last"], 5e-5, ["learning_rate=5e-05", "balance_losses=True"]),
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


def test_help_shows_our_settings(capsys):
    with pytest.raises(SystemExit, match="0"):
        read_flags(["--help"])
    assert {"--temperature", "--student_layers", "--output_dir"} <= set(re.findall(r"--\w+", capsys.readouterr().out))

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from hf_distill import DistillError, Predictor, export_onnx
from hf_distill.compat import TRANSFORMERS_5
from hf_distill.deploy import export, graph
from hf_distill.deploy.precision import float_notes
from hf_distill.serving.manifest import read_manifest
from hf_distill.serving.samples import SAMPLE_TEXTS
from tests import every_task, tiny

TEXTS = [text for text, _ in tiny.reviews(5, seed=3)]
PAIRS = list(zip(TEXTS, TEXTS[::-1]))


def torch_logits(folder, texts):
    inputs = AutoTokenizer.from_pretrained(folder)(texts, padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        return AutoModelForSequenceClassification.from_pretrained(folder).float()(**inputs).logits.numpy()


@pytest.mark.parametrize("architecture", ["bert", "roberta", "distilbert", "deberta-v2", "electra", "modernbert"])
def test_any_folder_exports_quietly_and_matches_pytorch_after_a_move(architecture, capfd):
    tokenizer = tiny.tokenizer(kind="Bert" if architecture in ("bert", "electra") else "DistilBert")
    folder = tiny.save(tiny.model(architecture, dropout=0.3), "model", tokenizer)
    capfd.readouterr()

    export_onnx(folder)

    assert capfd.readouterr() == ("", "")
    assert sorted(path.name for path in (folder / "onnx").iterdir()) == ["model.onnx", "model_quantized.onnx"]
    moved = folder.rename("moved")
    for texts in (TEXTS, PAIRS, TEXTS[:1]):
        served = Predictor.from_pretrained(moved, quantized=False).outputs(texts)
        np.testing.assert_allclose(served, torch_logits(moved, texts), atol=1e-4)
    assert Predictor.from_pretrained(moved)(["the film " * 500])[0]["label"] in tiny.CLASSES

    fused = 0 if architecture in ("deberta-v2", "modernbert") else 2  # relative and rotary positions stay plain
    assert operators(moved / "onnx/model_quantized.onnx").count("Attention") == fused
    assert "minds_padding" not in read_manifest(moved)["serving"]
    assert "Attention" not in operators(moved / "onnx/model.onnx")
    assert read_manifest(moved)["serving"]["rewrites"] == {
        "fp32": ["first_token"],
        "int8": ["attention"] * bool(fused) + ["first_token", "residuals"],
    }


def test_a_text_has_its_own_answer_though_padding_on_the_left_would_move_its_positions():
    folder = export_onnx(tiny.save(tiny.model(layers=1), "model", tiny.tokenizer(padding_side="left")))
    texts = ["dull", "the film was great", "a plot"]
    alone = np.concatenate([torch_logits(folder, [text]) for text in texts])
    assert np.abs(torch_logits(folder, texts) - alone).max() > 1e-3
    np.testing.assert_allclose(Predictor.from_pretrained(folder, quantized=False).outputs(texts), alone, atol=1e-4)


def test_the_int8_file_of_a_convolutional_text_model_keeps_its_mask():
    groups = {f"{name}_groups": 1 for name in ("q", "k", "v", "intermediate", "output")}
    folder = tiny.save(tiny.model("squeezebert", layers=1, embedding_size=16, **groups), "model")
    predictor = Predictor.from_pretrained(export_onnx(folder, validation_texts=TEXTS))
    feed = predictor.decoder.feeder.feed(predictor.decoder.feeder.encode(["dull", "the film was very very great"]))
    unmasked = feed | {"attention_mask": np.ones_like(feed["attention_mask"])}
    (first,), (second,) = (predictor.decoder.on_session(predictor.session, each) for each in (feed, unmasked))
    assert np.abs(first - second).max() > 1e-2


def test_a_classifier_that_int8_would_ruin_is_mended_without_any_data(trained_teacher):
    network = tiny.spoil_for_int8(AutoModelForSequenceClassification.from_pretrained(trained_teacher))
    predictor, unseen = Predictor.from_pretrained(export_onnx(tiny.save(network, "model"))), tiny.reviews(100, seed=5)
    assert sum(predictor(text)[0]["label"] == label for text, label in unseen) >= 95
    assert len(predictor.settings["validation"]["in_float"]) == 1


@pytest.mark.parametrize("spoilt", [False, True])
def test_a_tagger_keeps_an_operator_in_float_only_if_int8_would_ruin_it(spoilt):
    network = every_task.teacher("token-classification")
    network.bert.encoder.layer[-1].output.LayerNorm.bias.data[0] = 1e4 * spoilt
    network.classifier.weight.data[:, 0] = 0
    folder = export_onnx(tiny.save(network, "model"))

    int8, fp32 = (Predictor(folder, quantized).outputs(["a great film"])[0].logits for quantized in (True, False))
    assert np.linalg.norm(int8 - fp32) < 0.4 * np.linalg.norm(fp32)
    note = "All in int8, the model was far off on the built-in inputs, so 1 sensitive operator(s) stay in float."
    assert float_notes(folder) == [note] * spoilt


def test_scores_near_zero_are_no_reason_to_keep_operators_in_float():
    network = every_task.teacher("regression")
    before = tiny.save(network, "before", tiny.tokenizer(model_max_length=64))
    network.classifier.bias.data -= torch_logits(before, list(SAMPLE_TEXTS)).mean()
    assert float_notes(export_onnx(tiny.save(network, "model"))) == []


def operators(path):
    nodes = onnx.load(path).graph.node
    assert {node.domain for node in nodes} == {""}
    return [node.op_type for node in nodes]


def test_int8_weights_cannot_overflow_on_a_cpu_without_vnni(exported):
    model = onnx.load(exported / "onnx/model_quantized.onnx")
    tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    weights = [tensors[node.input[1]] for node in model.graph.node if node.op_type == "MatMulInteger"]
    assert len(weights) == 4 * 6 + 2  # four layers, the pooler and the classifier
    assert {each.dtype for each in weights} == {np.dtype(np.int8)}
    assert max(np.abs(each.astype(int)).max() for each in weights) <= 64
    tables = [each for each in tensors.values() if each.shape == (len(tiny.VOCABULARY), 16)]
    assert [table.itemsize for table in tables] == [1]


def test_int8_keeps_the_accuracy_one_text_at_a_time(exported):
    predictor, rows = Predictor.from_pretrained(exported), tiny.reviews(100, seed=4)
    assert sum(predictor(text)[0]["label"] == label for text, label in rows) >= 97


def test_the_graphs_have_free_axes_and_hold_no_local_path(exported):
    for path in (exported / "onnx").iterdir():
        session = onnxruntime.InferenceSession(path)
        assert not any(isinstance(axis, int) for each in session.get_inputs() for axis in each.shape)
        assert [each.name for each in session.get_outputs()] == ["logits"]
        assert not any(part.encode() in path.read_bytes() for part in (sys.prefix, str(exported.parent), ".py"))


@pytest.mark.skipif(TRANSFORMERS_5, reason="Optimum needs transformers 4")
@pytest.mark.parametrize("quantized", [False, True])
def test_optimum_loads_both_files(exported, quantized):
    from optimum.onnxruntime import ORTModelForSequenceClassification

    name = "model_quantized.onnx" if quantized else "model.onnx"
    model = ORTModelForSequenceClassification.from_pretrained(exported, subfolder="onnx", file_name=name)
    logits = torch.cat([model(**tiny.tokenizer()(text, return_tensors="pt")).logits for text in TEXTS])
    np.testing.assert_allclose(logits, Predictor.from_pretrained(exported, quantized).outputs(TEXTS, 1), atol=1e-5)


def test_a_graph_that_disagrees_with_pytorch_is_discarded(trained_teacher, exported, monkeypatch):
    def swap_mask_and_segments(_source, _validation, staging):
        shutil.copytree(exported / "onnx", staging / "onnx")
        model, other = onnx.load(staging / "onnx/model.onnx"), ["attention_mask", "token_type_ids"]
        for node in model.graph.node:
            node.input[:] = [dict(zip(other, other[::-1])).get(name, name) for name in node.input]
        onnx.save(model, staging / "onnx/model.onnx")
        return {}

    monkeypatch.setattr(export.convert, "write_graphs", swap_mask_and_segments)
    with pytest.raises(DistillError, match="outputs differ from PyTorch's by"):
        export_onnx(trained_teacher, "out")
    assert list(Path("out").iterdir()) == []


def test_an_export_after_bf16_is_exact_and_never_outlives_its_weights():
    trainer = tiny.trained(bf16=True, hidden_weight=1)
    trainer.save_model("student")
    export_onnx("student")
    served = Predictor.from_pretrained("student", quantized=False).outputs(TEXTS)
    np.testing.assert_allclose(served, torch_logits("student", TEXTS), atol=1e-4)
    with pytest.raises(DistillError, match="holds an export already"):
        export_onnx("student")

    trainer.save_model("student")
    assert len(Predictor.from_pretrained("student")(TEXTS)) == len(TEXTS)
    trainer.train()
    trainer.save_model("student")
    assert list(Path("student/onnx").iterdir()) == []


def test_a_hub_model_with_an_overridden_tokenizer_and_weights_past_the_single_file_limit(hub, monkeypatch):
    folder = tiny.save(tiny.model().half(), "source", tiny.tokenizer(do_lower_case=False))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"do_lower_case": True}))
    hub.host("tester/foreign", folder)
    monkeypatch.setattr(graph, "SINGLE_FILE_BYTES", 0)
    with pytest.raises(DistillError, match="give output_dir"):
        export_onnx("tester/foreign")

    with pytest.raises(DistillError, match="another model's weights"):
        export_onnx("tester/foreign", folder)
    tiny.model(classes=["stale", "names"]).config.save_pretrained("out")

    export_onnx("tester/foreign", "out")

    assert "stale" not in Path("out/config.json").read_text()
    assert Path("out/onnx/model.onnx_data").exists()
    served = Predictor.from_pretrained("out", quantized=False).outputs(["THE Film"])
    np.testing.assert_allclose(served, torch_logits(folder, ["the film"]), atol=5e-3)


def test_a_folder_without_a_head_or_a_tokenizer_is_refused():
    with pytest.raises(DistillError, match="predictions are random"):
        export_onnx(tiny.save(tiny.model().base_model, "body"), task="text-classification")
    tiny.model().save_pretrained("bare")
    with pytest.raises(DistillError, match="no fast tokenizer"):
        export_onnx("bare")


def test_weights_in_a_file_apart_are_as_readable_as_the_graph_and_load_through_the_links_of_a_cache(monkeypatch):
    monkeypatch.setattr(graph, "SINGLE_FILE_BYTES", 0)
    folder = export_onnx(tiny.save(tiny.model(), "model"))
    files = list(folder.glob("onnx/model*"))
    assert (len(files), len({each.stat().st_mode for each in files})) == (4, 1)
    expected = Predictor.from_pretrained(folder).outputs(["the film"])
    for number, file in enumerate(files):
        Path(f"blobs/{number}").mkdir(parents=True)
        file.symlink_to(file.rename(Path(f"blobs/{number}/content").absolute()))
    np.testing.assert_array_equal(Predictor.from_pretrained(folder).outputs(["the film"]), expected)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
def test_an_export_leaves_another_programs_file_alone(name):
    Path(name).write_text('{"port": 80}')
    with pytest.raises(DistillError, match=f"holds a {name}"):
        export_onnx(tiny.save(tiny.model(), "model"), ".", overwrite=True)
    assert Path(name).read_text() == '{"port": 80}'


def test_thresholds_come_from_shuffled_pandas_columns_and_outlast_an_export_of_the_same_model():
    model, rows = every_task.saved_teacher("multi-label"), pd.DataFrame(every_task.rows("multi-label", 60))
    rows = rows.sample(40, random_state=0)

    def thresholds(source=model, **validation):
        return read_manifest(export_onnx(source, "out", overwrite=True, **validation))["serving"].get("thresholds")

    tuned = thresholds(validation_texts=rows["text"], validation_labels=rows["labels"])
    assert thresholds() == tuned
    assert thresholds(tiny.save(every_task.model("multi-label"), "other")) is None
    assert thresholds(validation_texts=list(rows["text"]), validation_labels=list(rows["labels"])) == tuned is not None


@pytest.mark.parametrize("architecture", ["bart", "gpt2", *["t5"] * TRANSFORMERS_5])  # Optimum has no T5 classifier
def test_a_text_that_spells_the_end_token_leaves_its_neighbours_answer_alone(architecture):
    folder = tiny.save(tiny.pooling_at_the_end(architecture), "model", tiny.tokenizer(kind="Bart"))
    texts = ["the film was very great and it", "a [SEP] b [SEP] dull", "a [SEP] b", "it was dull"]
    served = Predictor.from_pretrained(export_onnx(folder), quantized=False).outputs(texts)
    np.testing.assert_allclose(served, np.vstack([torch_logits(folder, [text]) for text in texts]), atol=1e-3)

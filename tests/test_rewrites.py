import json
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from transformers import AutoModelForSequenceClassification

from hf_distill import DistillError, Predictor, export_onnx
from hf_distill.deploy.graph import save_beside, save_draft
from hf_distill.deploy.optimize import Optimizer
from hf_distill.deploy.precision import float_notes
from hf_distill.deploy.rewrites.first_token import keep_first_token
from hf_distill.deploy.rewrites.residuals import sum_residuals
from hf_distill.deploy.rewrites.tables import quantize_tables
from hf_distill.deploy.validation import Examples, Validation
from hf_distill.deploy.verify import graph_outputs
from hf_distill.serving.manifest import read_manifest
from hf_distill.tasks import TASKS
from tests import tiny

FEED = dict(tiny.tokenizer()(["the film was very dull", "great"], padding=True, return_tensors="np"))


def small_graph(body, constants):
    header = '<ir_version: 10, opset_import: ["" : 20]> small (int64[B, L] input_ids) => (float[B, N] logits)'
    return save_draft(ir.from_onnx_text(f"{header} <{constants}> {{ {body} }}"), Path())


def executed(path):
    """The operator and the shape of the first input of each node that ONNX Runtime runs, after its own fusions."""
    options = onnxruntime.SessionOptions()
    options.enable_profiling = True
    session = onnxruntime.InferenceSession(path, options)
    session.run(None, FEED)
    nodes = [event["args"] for event in json.loads(Path(session.end_profiling()).read_text()) if event["cat"] == "Node"]
    return [(node["op_name"], *node["input_type_shape"][0].values()) for node in nodes]


@pytest.mark.parametrize(("file", "for_one_token"), [("model.onnx", 3), ("model_quantized.onnx", 4)])
def test_the_last_layers_products_are_for_one_token(exported, file, for_one_token):
    """The output projection and the feed-forward block, and the query too where attention is fused."""
    products = [shape for name, shape in executed(exported / "onnx" / file) if "MatMul" in name and len(shape) == 3]
    assert sorted(shape[1] for shape in products) == [1] * for_one_token + [7] * (24 - for_one_token)


def test_onnx_runtime_fuses_the_integer_products_and_not_the_residuals(exported):
    names = {name for name, _ in executed(exported / "onnx/model_quantized.onnx")}
    assert "DynamicQuantizeMatMul" in names
    assert not names & {"MatMulInteger", "SkipLayerNormalization", "Softmax"}


def test_a_head_that_also_averages_the_tokens_keeps_them_all():
    body = """rows = Gather(table, input_ids)  states = Tanh(rows)  first = Gather<axis=1>(states, zero)
              mean = ReduceMean<keepdims=0>(states, one)  logits = Add(first, mean)"""
    path = small_graph(body, "float[2, 2] table = {1, 2, 3, 4}, int64 zero = {0}, int64[1] one = {1}")
    assert not keep_first_token(ir.load(path))


def test_a_rewrite_that_changes_the_logits_or_breaks_the_graph_is_dropped(exported):
    def changing(operator):
        def rewrite(model):
            next(node for node in model.graph if node.op_type == "Tanh").op_type = operator
            return True

        return rewrite

    optimize = Optimizer(save_draft(ir.load(exported / "onnx/model.onnx"), Path()), [FEED])
    path, kept = optimize({"wrong": changing("Sigmoid"), "right": sum_residuals, "broken": changing("NoSuchOperator")})
    assert kept == ["right"]
    assert {"Sum", "Tanh"} <= {node.op_type for node in onnx.load(path).graph.node}


def test_one_large_row_of_a_table_does_not_blur_the_others():
    body = "rows = Gather(table, input_ids)  logits = Gather<axis=1>(rows, zero)"
    path = small_graph(body, "float[3, 2] table = {1.27, -0.504, 12700, 149, 0, 0}, int64 zero = {0}")
    model = ir.load(path)
    assert quantize_tables(model)
    (rows,) = graph_outputs(save_beside(model, path), [{"input_ids": np.arange(3)[:, None]}])
    np.testing.assert_allclose(rows, [1.27, -0.5, 12700, 100, 0, 0], rtol=1e-6)


def test_outputs_join_up_where_a_text_has_as_many_tokens_as_there_are_classes(exported):
    feeds = [dict(tiny.tokenizer()([text], return_tensors="np")) for text in ("film", "the film")]
    assert np.concatenate(graph_outputs(exported / "onnx/model.onnx", feeds)).shape == (6,)


def test_points_lost_count_labels_and_else_the_fp32_models_belief():
    exact, quantized = np.log([[0.8, 0.2]] * 4), np.array([[0, 1], [0, 1], [0, 1], [1, 0]])
    # A right answer lost, a wrong one mended, 0.8 - 0.2 without a label, and no change.
    assert TASKS["text-classification"].points_lost(None, exact, quantized, [0, 1, None, 0]) == pytest.approx(15)
    small, large = (Validation(None, None, Examples(["a"] * rows, [0] * rows)) for rows in (50, 1000))
    assert [small.allows(2), small.allows(4), large.allows(0.5), large.allows(0.6)] == [True, False, True, False]


def test_only_the_operator_that_int8_hurts_stays_in_float(trained_teacher):
    folder = tiny.save(
        tiny.spoil_for_int8(AutoModelForSequenceClassification.from_pretrained(trained_teacher)), "model"
    )
    (texts, labels), unseen = zip(*tiny.reviews(60, seed=4)), tiny.reviews(100, seed=5)

    export_onnx(folder, validation_texts=texts, validation_labels=labels)

    found, predictor = read_manifest(folder)["serving"]["validation"], Predictor.from_pretrained(folder)
    assert found["points_lost_all_int8"] > 30
    assert found["points_lost"] < 2
    assert sum(predictor(text)[0]["label"] == label for text, label in unseen) >= 95
    operators = [node.op_type for node in onnx.load(predictor.path).graph.node]
    assert (operators.count("MatMulInteger"), operators.count("Gemm")) == (4 * 6 + 1, 1)
    assert "1 sensitive operator(s) stay in float" in float_notes(folder)[0]


@pytest.mark.parametrize(
    ("texts", "labels", "message"),
    [("one text", None, "as a list"), (["a"], [0, 1], "as many"), (["a", "b"], ["good", "great"], "holds 'great'")],
)
def test_validation_data_that_does_not_fit_is_refused(trained_teacher, texts, labels, message):
    with pytest.raises(DistillError, match=message):
        export_onnx(trained_teacher, "out", validation_texts=texts, validation_labels=labels)

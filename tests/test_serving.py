import json
import shutil
from pathlib import Path

import pytest
from transformers import pipeline

from hf_distill import DistillError, Predictor
from hf_distill.cli import main
from hf_distill.serving import timing
from tests import tiny

TEXTS = [text for text, _ in tiny.reviews(40, seed=3)]


def rounded(answer):
    if isinstance(answer, list):
        return [rounded(each) for each in answer]
    return {"label": answer["label"], "score": pytest.approx(answer["score"], abs=1e-5)}


@pytest.mark.parametrize("options", [{}, {"top_k": 1}, {"top_k": 2}, {"top_k": None}])
def test_answers_are_those_of_a_pipeline(exported, options):
    ours, reference = (
        Predictor.from_pretrained(exported, quantized=False),
        pipeline("text-classification", str(exported)),
    )
    pairs = [{"text": first, "text_pair": second} for first, second in zip(TEXTS[:3], TEXTS[3:])]
    for inputs in (TEXTS, TEXTS[0], pairs):
        assert ours(inputs, **options) == rounded(reference(inputs, **options))
    assert ours([tuple(pair.values()) for pair in pairs], **options) == ours(pairs, **options)


def test_empty_and_wrong_inputs(exported):
    predictor = Predictor.from_pretrained(exported)
    assert predictor([]) == []
    assert len(predictor(["", " "])) == 2
    for inputs in ([None], [3], [("a", "b", "c")], {"sentence": "a"}):
        with pytest.raises(DistillError, match="Cannot classify"):
            predictor(inputs)
    with pytest.raises(DistillError, match="top_k is 0"):
        predictor("a", top_k=0)


def test_what_cannot_be_served_says_why(exported, trained_teacher):
    with pytest.raises(DistillError, match="hf-distill export"):
        Predictor.from_pretrained(trained_teacher)
    with pytest.raises(DistillError, match="neither a folder nor"):
        Predictor.from_pretrained("tester/absent")
    shutil.copytree(exported, "newer")
    Path("newer/distillation.json").write_text('{"format_version": 99}')
    with pytest.raises(DistillError, match="Upgrade hf_distill"):
        Predictor.from_pretrained("newer")


def test_predict_and_bench_run_without_the_training_libraries(exported):
    absent = ["torch", "transformers", "datasets", "accelerate", "pandas", "pyarrow", "onnx", "xxhash", "joblib"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); from hf_distill.cli import main; main()"
    tiny.write_csv("texts.csv", [("great film", 1), ("", 2), ("dull plot", 3)], header=("review", "stars"))

    def labels(*flags, **options):
        lines = tiny.python("-c", script, "predict", exported, *flags, **options).stdout.splitlines()
        return [json.loads(line)["label"] for line in lines]

    assert labels("great film", "--threads", "1", "dull plot") == ["good", "bad"]
    assert labels(input="it was okay\nawful\n") == ["fine", "bad"]
    assert labels("--data", "texts.csv")[::2] == ["good", "bad"]
    table = tiny.python("-c", script, "bench", exported, "--calls", "3", "--batch_sizes", "1", "4").stdout
    assert [line.split()[:3:2] for line in table.splitlines()[1:]] == [[m, b] for m in ("fp32", "int8") for b in "14"]
    Path("texts.parquet").touch()
    assert (
        "needs pyarrow" in tiny.python("-c", script, "predict", exported, "--data", "texts.parquet", check=False).stderr
    )


def test_the_export_command(trained_teacher, capsys):
    main(["export", str(trained_teacher), "--output_dir", "out", "--max_length", "4"])
    main(["predict", "out", "--top_k", "2", "--fp32", "the great", "the great awful awful awful"])
    _, short, truncated = capsys.readouterr().out.splitlines()
    assert short == truncated
    assert len(json.loads(short)) == 2


def test_timing_leaves_the_warm_up_out(monkeypatch):
    clock, durations = [0.0], iter([9] * timing.WARM_UP_CALLS + [0.001, 0.002, 0.005])
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    measured = timing.time_calls(lambda _: clock.insert(0, clock[0] + next(durations)), ["a"], batch_size=4, calls=3)
    assert (measured.p50_ms, measured.p95_ms, measured.texts_per_second) == pytest.approx((2, 4.7, 1500))

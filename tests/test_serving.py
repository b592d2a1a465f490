import csv
import itertools
import json
import shutil
from pathlib import Path

import onnxruntime
import pandas as pd
import pytest
import tokenizers
from transformers import AutoModelForSequenceClassification, pipeline

from hf_distill import DistillError, Predictor
from hf_distill.cli import main
from hf_distill.data.inputs import Columns
from hf_distill.serving import providers, timing
from hf_distill.serving.batching import length_batches
from hf_distill.serving.runner import Runner
from hf_distill.serving.tokenizing import Tokens
from hf_distill.workflows.predict import predict_rows
from tests import tiny

SERVING_PYTHON = tiny.ROOT / ".venv-serving/bin/python"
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


@pytest.mark.parametrize(
    ("lengths", "rows", "tokens", "batches"),
    [
        ([5, 7, 6, 7, 5], 2, 100, [[1, 3], [2, 0], [4]]),
        ([10, 10, 300, 10], 32, 25, [[2], [0, 1], [3]]),
        ([100, 70, 10, 9], 32, 1000, [[0, 1], [2, 3]]),  # 30 tokens of padding are borne, and 90 more are not
        ([], 32, 100, []),
    ],
)
def test_batches_keep_to_their_rows_their_tokens_and_little_padding(lengths, rows, tokens, batches):
    assert length_batches(lengths, rows, tokens) == batches


def test_bulk_work_is_shared_among_threads_and_comes_back_in_order(exported):
    texts = [text for text, _ in tiny.reviews(400, seed=5)]
    shared, alone = (Predictor.from_pretrained(exported, threads=threads) for threads in (2, 1))
    shared(texts[:40])
    assert "_single_threaded" not in vars(shared.runner)
    assert shared(texts) == alone(texts)
    assert "_single_threaded" in vars(shared.runner)
    assert [each["label"] for each in shared(texts)[:20]] == [label for _, label in tiny.reviews(20, seed=5)]


def test_bulk_work_never_uses_a_file_that_has_replaced_the_loaded_one(exported):
    texts = [text for text, _ in tiny.reviews(400, seed=5)]
    predictor = Predictor.from_pretrained(shutil.copytree(exported, "model"), threads=2)
    Path("model/onnx/model.onnx").replace(predictor.path)
    assert predictor(texts) == Predictor.from_pretrained(exported, threads=1)(texts)


def test_bulk_work_goes_on_after_the_main_thread_has_ended(exported):
    script = (
        "import sys, threading; from hf_distill import Predictor;"
        "p = Predictor.from_pretrained(sys.argv[1], threads=2);"
        "threading.Thread(target=lambda: threading.main_thread().join() or print(len(p(['a film'] * 999)))).start()"
    )
    assert tiny.python("-c", script, exported).stdout == "999\n"


def test_empty_and_wrong_inputs(exported):
    predictor = Predictor.from_pretrained(exported)
    assert predictor([]) == []
    assert len(predictor(["", " "])) == 2
    for inputs in ([None], [3], [("a", "b", "c")], {"sentence": "a"}):
        with pytest.raises(DistillError, match="Cannot read"):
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
    absent = [
        "torch",
        "transformers",
        "datasets",
        "accelerate",
        "pandas",
        "pyarrow",
        "onnx",
        "xxhash",
        "joblib",
        "openpyxl",
    ]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); from hf_distill.cli import main; main()"
    tiny.write_csv("texts.csv", [("great film", 1), ("", 2), ("dull plot", 3)], header=("review", "stars"))

    def labels(*flags, **options):
        lines = tiny.python("-c", script, "predict", exported, *flags, **options).stdout.splitlines()
        return [json.loads(line)["prediction"] for line in lines]

    assert labels("great film", "--threads", "1", "dull plot") == ["good", "bad"]
    assert labels(input="it was okay\nawful\n") == ["fine", "bad"]
    assert labels("--data", "texts.csv") == ["good", None, "bad"]
    table = tiny.python("-c", script, "bench", exported, "--calls", "3", "--batch_sizes", "1", "4").stdout
    assert len(table.splitlines()) == 1 + 2 * 2 * 2
    Path("texts.parquet").touch()
    assert (
        "needs pyarrow" in tiny.python("-c", script, "predict", exported, "--data", "texts.parquet", check=False).stderr
    )


@pytest.mark.skipif(not SERVING_PYTHON.exists(), reason="`make test` sets up this environment")
def test_a_serving_image_with_the_newest_libraries_gives_the_same_answers(exported):
    def command(*words):
        return tiny.python("-m", "hf_distill", *words, executable=SERVING_PYTHON).stdout.splitlines()

    pairs = [*zip(TEXTS, TEXTS[::-1]), ("GREAT film! " * 40, "Naïve 电影")]
    tiny.write_csv("pairs.csv", pairs, header=("text", "text_pair"))
    rows = map(json.loads, command("predict", exported, "--fp32", "--data", "pairs.csv"))
    answers = [{"label": row["prediction"], "score": row["score"]} for row in rows]
    assert answers == rounded(Predictor.from_pretrained(exported, quantized=False)(pairs))
    assert command("bench", exported, "--calls", "2", "--lengths", "20")[1].split()[3] == "20"


def test_the_export_command(trained_teacher, capsys):
    main(["export", str(trained_teacher), "--output_dir", "out", "--max_length", "4"])
    main(["predict", "out", "--top_k", "2", "--fp32", "the great", "the great awful awful awful"])
    _, short, truncated = capsys.readouterr().out.splitlines()
    assert json.loads(short) == json.loads(truncated) | {"text": "the great"}
    assert list(json.loads(short)) == ["text", "prediction", "score", "prediction_2", "score_2"]


def test_a_large_call_is_answered_in_parts_and_a_wrong_option_before_any(exported, monkeypatch):
    predictor, sizes = Predictor.from_pretrained(exported, quantized=False), []
    whole, encode = [each["label"] for each in predictor(TEXTS)], predictor.decoder.feeder.encode
    monkeypatch.setattr(predictor.decoder, "inputs_at_a_time", 4)
    monkeypatch.setattr(predictor.decoder.feeder, "encode", lambda texts: sizes.append(len(texts)) or encode(texts))
    with pytest.raises(DistillError, match="no option 'truncation'"):
        predictor(TEXTS, truncation=True)
    assert [each["label"] for each in predictor(iter(TEXTS))] == whole
    assert sizes == [16, 16, 8]


def test_very_long_rows_never_run_side_by_side(exported):
    runner = Runner(exported / "onnx/model.onnx", "CPUExecutionProvider", 2, lambda session, _: session)
    sessions = runner.run([[0], [1], [2], [3]], list, [8000, 3000, 2000, 2000])
    assert [each is runner.session for each in sessions] == [True, True, False, False]


def test_a_text_of_no_tokens_is_refused():
    definition = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).to_str()
    with pytest.raises(DistillError, match="makes no token"):
        Tokens(definition, {"max_length": 8, "truncation_side": "right"}).encode(["a", ""])


def test_the_export_command_checks_int8_on_texts_without_labels(trained_teacher, capsys):
    tiny.save(tiny.spoil_for_int8(AutoModelForSequenceClassification.from_pretrained(trained_teacher)), "model")
    main(["export", "model", "--data", str(tiny.write_csv("a.csv", [[text] for text in TEXTS], header=["review"]))])
    assert "on 40 validation rows, so 1 sensitive operator(s) stay in float" in capsys.readouterr().out


def test_predict_keeps_rows_and_their_order_and_writes_no_formula(exported):
    texts = ['=HYPERLINK("x") great', "", "@dull", "a;=1 okay", "-2", *TEXTS]
    tiny.write_csv("in.csv", [(f"{n:03}", text, "+x") for n, text in enumerate(texts)], header=("=id", "text", "score"))
    flags = ["predict", str(exported), "--fp32", "--data", "in.csv", "--output", "out.csv"]
    main(flags)
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["'=id", "text", "score", "new_prediction", "new_score"]
    assert [row[:3] for row in rows] == [[f"{n:03}", "'" * (n in (0, 2)) + text, "'+x"] for n, text in enumerate(texts)]
    assert [row[3] for row in rows[5:]] == [each["label"] for each in Predictor.from_pretrained(exported, False)(TEXTS)]
    assert rows[1][3:] == ["", ""]
    with pytest.raises(SystemExit, match="pass --overwrite"):
        main(flags)

    before = Path("out.csv").read_bytes()
    Path("in.csv").write_text("text\n" + "fine\n" * 3000 + "one, two\n")
    with pytest.raises(SystemExit, match="line 3002"):
        main([*flags, "--overwrite"])
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "out.csv"]
    assert Path("out.csv").read_bytes() == before


def test_predict_reads_no_further_than_it_has_to(exported):
    endless = ({"text": "great", "n": n} for n in itertools.count())
    rows = predict_rows(Predictor.from_pretrained(exported), endless, Columns(("text",)), ["label", "p"], 100)
    assert [row["n"] for row in itertools.islice(rows, 250)] == list(range(250))
    assert next(endless)["n"] == 300


def test_bench_covers_its_grid_with_texts_of_the_lengths_asked_for(exported, capsys):
    data = ["--data", str(tiny.write_csv("a.csv", [("the film was great", 1), ("a dull plot it was , very", 0)]))]
    quick = ["bench", str(exported), "--calls", "2", "--files", "int8"]
    main([*quick, *data, "--threads", "1", "2", "--lengths", "5", "40", "--batch_sizes", "1", "4"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert [tuple(row[2:5]) for row in rows] == list(itertools.product("12", ["5", "40"], "14"))
    assert all(0 < float(row[5]) <= float(row[6]) <= float(row[7]) for row in rows)
    main([*quick, *data, "--batch_sizes", "1"])
    assert capsys.readouterr().out.splitlines()[1].split()[3] == "8"  # the mean of 6 and 9, rounded
    with pytest.raises(SystemExit, match="at most 64 tokens"):
        main([*quick, "--lengths", "65"])


def test_a_provider_that_is_absent_or_does_no_work_is_an_error_and_not_a_figure(exported, capsys, monkeypatch):
    with pytest.raises(SystemExit, match="has no provider 'tensorrt'"):
        main(["bench", str(exported), "--provider", "tensorrt"])
    # As when CUDA's libraries are missing: ONNX Runtime lists the provider, warns, and runs on the CPU.
    session = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *given, **_: session(*given, providers=[providers.CPU]))
    with pytest.raises(SystemExit, match=r"CUDAExecutionProvider falls back to the CPU for model\.onnx \(.*MatMul"):
        main(["bench", str(exported), "--provider", "cuda"])
    assert capsys.readouterr().out == ""


def test_timing_leaves_the_warm_up_out(monkeypatch):
    clock, durations = [0.0], iter([9] * timing.WARM_UP_CALLS + [0.001, 0.002, 0.005])
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    measured = timing.time_calls(lambda _: clock.insert(0, clock[0] + next(durations)), ["a"], batch_size=4, calls=3)
    assert (measured.p50_ms, measured.p95_ms, measured.texts_per_second) == pytest.approx((2, 4.7, 1500))


@pytest.mark.parametrize(("calls", "made"), [(300, 20), (50, 10)])
def test_a_slow_model_is_timed_on_few_calls(monkeypatch, calls, made):
    seen = []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: len(seen))
    timing.time_calls(seen.append, ["a"], batch_size=1, calls=calls, seconds=3)
    assert len(seen) == 1 + made  # one call uses up the warm-up's share


def test_the_work_that_a_report_times_is_a_whole_call(exported):
    predictor = Predictor(exported)
    assert predictor.timed(["a film"]) == predictor(["a film"])


def test_a_table_or_a_file_is_not_taken_for_texts(exported):
    with pytest.raises(DistillError, match="a whole table"):
        Predictor(exported)(pd.DataFrame({"id": [1], "text": ["a film"]}))
    with pytest.raises(SystemExit, match="To answer its rows, give it with --data"):
        main(["predict", str(exported), str(tiny.write_csv("inbox.csv", tiny.reviews(2)))])


@pytest.mark.parametrize("words", [["predict", "out", "a film"], ["bench", "out"], ["export", "out"]])
def test_a_runs_folder_leads_to_its_student(words, exported):
    shutil.copytree(exported, "out/student")
    with pytest.raises(SystemExit, match="Its student is out/student"):
        main(words)


def test_predict_prints_a_binary_key_and_half_a_character(exported, capsys):
    pd.DataFrame({"text": ["a great film"], "key": [b"\x00\xff"]}).to_parquet("keyed.parquet")
    Path("cut.jsonl").write_text('{"text": "a great film", "user": "\\ud83d"}\n')
    for file in ("keyed.parquet", "cut.jsonl"):
        main(["predict", str(exported), "--data", file])
    keyed, cut = map(json.loads, capsys.readouterr().out.splitlines())
    assert (keyed["key"], cut["user"]) == ("00ff", "\ud83d")

"""Serving a model that generates text, against `generate` in PyTorch."""

import json
import math
from pathlib import Path

import onnx
import pytest
import sacrebleu
import tokenizers
import torch

from hf_distill import DistillError, Predictor, export_onnx
from hf_distill.cli import main
from hf_distill.exchanges import Exchange
from hf_distill.serving.sequences import Sequences
from hf_distill.tasks import TASKS
from tests import tiny, writers
from tests.writers import END, said

PROMPTS = ["a", "the film was very dull and the cast was plain", "好 🙂 it was"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}

    def folder(architecture="llama"):
        if architecture not in made:
            network = writers.model(architecture, width=32)
            made[architecture] = export_onnx(writers.save(network, tmp_path_factory.mktemp(architecture)))
        return made[architecture]

    return folder


def generated(network, ids, count=12):
    tokens = network.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0].tolist()
    tokens = tokens[1 if network.config.is_encoder_decoder else len(ids) :]
    text = writers.tokenizer_for(network).decode(tokens, skip_special_tokens=True)
    return {"generated_text": text, "finished": tokens[-1] == END}


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen3", "gemma2", "t5", "bart"])
def test_greedy_fp32_output_is_pytorchs_alone_or_in_a_batch(architecture, folders):
    network = writers.model(architecture, width=32)
    expected = [generated(network, writers.tokenizer_for(network)(each)["input_ids"]) for each in PROMPTS]
    fp32, int8 = (Predictor.from_pretrained(folders(architecture), quantized) for quantized in (False, True))
    assert fp32(PROMPTS, max_new_tokens=12) == expected
    assert fp32(PROMPTS[1], max_new_tokens=12) == expected[1]
    assert int8(PROMPTS, max_new_tokens=6) == int8(PROMPTS, batch_size=1, max_new_tokens=6)


def test_a_chat_is_rendered_as_transformers_does(folders):
    chat = [said("system", "be brief"), said("user", "the film?")]
    ids = writers.tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    answer = Predictor.from_pretrained(folders(), quantized=False)(chat, max_new_tokens=12)
    assert answer == generated(writers.model(width=32), ids)


def test_an_end_token_that_is_typed_stays_in_the_prompt(folders):
    tokenizer = writers.tokenizer()
    prompt, feeder = f"the film{tokenizer.eos_token}", Predictor.from_pretrained(folders()).decoder.feeder
    assert feeder.prompt(Exchange(prompt)) == [*feeder.prompt(Exchange("the film")), END]


def test_an_answer_that_ends_within_a_character_holds_nothing_of_its_prompt():
    pieces = ["secret", "<0x0A>", "<0xF0>", "a", "<end>"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({piece: n for n, piece in enumerate(pieces)}, "a"))
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    feeder = Sequences(tokenizer.to_str(), {"max_length": 8, "truncation_side": "right", "stop_ids": [4]})
    assert feeder.spelt([0, 1], [2]) == "\ufffd"


def test_rows_end_where_each_stops():
    network, tokenizer = writers.model(width=32), writers.tokenizer()
    ids = tokenizer(PROMPTS[0])["input_ids"]
    third = network.generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False)[0, -1]
    network.lm_head.weight.data[END] = 1.01 * network.lm_head.weight.data[third]
    expected = [generated(network, tokenizer(each)["input_ids"]) for each in PROMPTS]
    assert {each["finished"] for each in expected} == {True, False}
    served = Predictor.from_pretrained(export_onnx(writers.save(network, "model")), quantized=False)
    assert served(PROMPTS, max_new_tokens=12) == expected


def test_each_step_after_the_first_reads_one_token(folders):
    predictor, lengths = Predictor.from_pretrained(folders()), []
    run = predictor.session.run
    predictor.session.run = lambda names, feed: lengths.append(feed["input_ids"].shape[1]) or run(names, feed)
    predictor(PROMPTS[1], max_new_tokens=4)
    assert lengths == [len(writers.tokenizer()(PROMPTS[1])["input_ids"]), 1, 1, 1]


def test_the_int8_graph_has_no_float_matrix_and_stays_close(folders):
    graph = onnx.load(folders() / "onnx/model_quantized.onnx").graph
    assert max(math.prod(each.dims) for each in graph.initializer if each.data_type == onnx.TensorProto.FLOAT) < 32 * 32
    rows = [Exchange(**row) for row in writers.pairs()]
    fp32, int8 = (sum(each.loss for each in Predictor(folders(), q).outputs(rows)) for q in (False, True))
    assert int8 == pytest.approx(fp32, rel=0.02)


def test_a_huge_feature_before_the_head_does_not_round_the_others_away():
    network = writers.model("gpt2", width=32)
    network.transformer.ln_f.bias.data[5], network.lm_head.weight.data[:, 5] = 1000, 0
    folder, rows = export_onnx(writers.save(network, "model")), [Exchange(**row) for row in writers.pairs()]
    fp32, int8 = ([each.loss for each in Predictor(folder, q).outputs(rows)] for q in (False, True))
    assert int8 == pytest.approx(fp32, rel=0.01)


def test_sampling_follows_the_models_probabilities_and_its_seed(folders):
    predictor, network = Predictor.from_pretrained(folders(), quantized=False), writers.model(width=32)
    options = {"max_new_tokens": 1, "temperature": 0.5, "top_k": 2, "seed": 1}
    drawn = [each["generated_text"] for each in predictor(["the film"] * 600, **options)]
    logits, tokens = network(**writers.tokenizer()("the film", return_tensors="pt")).logits[0, -1].topk(2)
    share = drawn.count(writers.tokenizer().decode(tokens[0])) / 600
    assert share == pytest.approx((logits / 0.5).softmax(0)[0].item(), abs=0.06)
    assert [each["generated_text"] for each in predictor(["the film"] * 20, batch_size=3, **options)] == drawn[:20]


@pytest.mark.parametrize("architecture", ["llama", "t5"])
def test_the_scores_are_those_of_transformers_and_sacrebleu(architecture, folders):
    network, predictor = writers.model(architecture, width=32), Predictor(folders(architecture), quantized=False)
    task, tokenizer, rows = TASKS[predictor.settings["decoder"]], writers.tokenizer_for(network), writers.pairs(6)
    loss = count = 0
    for row in rows:
        ids, labels = (tokenizer(row[name])["input_ids"] for name in ("prompt", "completion"))
        count += (scored := len(labels) + (architecture == "llama"))
        if architecture == "llama":
            ids, labels = [*ids, *labels, END], [-100] * len(ids) + [*labels, END]
        loss += scored * network(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
    exchanges = [Exchange(**row) for row in rows]
    answers = task.decide(predictor.decoder, predictor.outputs(exchanges))
    gold = list(map(task.gold, exchanges))
    if architecture == "t5":
        written = ["the film was very dull indeed", "it was a great cast", "a", "b c", "so it was", "very good"]
        gold = ["the film was very dull", "it was a great plot", "a", "b", "it was", "very good film"]
        answers = [each._replace(written=text) for each, text in zip(answers, written)]

    scores = task.scores(task.tally(answers, gold, ()), torch.ones(6).numpy())

    assert scores["perplexity"] == pytest.approx(math.exp(loss / count), rel=1e-3)
    assert architecture != "t5" or 100 * scores["bleu"] == pytest.approx(sacrebleu.corpus_bleu(written, [gold]).score)


def test_predict_writes_a_files_completions(folders):
    tiny.write_csv("prompts.csv", [[each] for each in PROMPTS], header=["prompt"])
    main(["predict", str(folders()), "--data", "prompts.csv", "--output", "out.jsonl", "--max_new_tokens", "5"])
    expected = Predictor.from_pretrained(folders())(PROMPTS, max_new_tokens=5)
    written = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert written == [{"prompt": prompt} | each for prompt, each in zip(PROMPTS, expected)]


def test_it_generates_where_only_the_serving_libraries_are(folders):
    if not (python := tiny.ROOT / ".venv-serving/bin/python").exists():
        pytest.skip("`make test` builds the serving environment")
    chat = [said("user", "好 the film")]
    code = (
        f"import json, hf_distill; print(json.dumps(hf_distill.Predictor.from_pretrained({str(folders())!r})({chat})))"
    )
    assert json.loads(tiny.python("-c", code, executable=python).stdout) == Predictor(folders())(chat)


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ("a film " * 200, {}, "the model's limit is 96"),
        ([said("user", "a"), said("assistant", "b")], {}, "ends with the assistant"),
        ("a", {"num_beams": 2}, "no option 'num_beams'"),
        ("a", {"max_new_tokens": 0}, "1 or more"),
    ],
)
def test_bad_requests_are_refused(given, options, message, folders):
    with pytest.raises(DistillError, match=message):
        Predictor(folders())(given, **options)


@pytest.mark.parametrize("architecture", writers.ENCODER_DECODERS)
def test_the_encoder_is_no_part_of_the_later_steps(architecture, folders):
    graph = onnx.load(folders(architecture) / "onnx/model.onnx").graph
    products = [node.name for node in graph.node if node.op_type == "MatMul"]
    assert any("/decoder/" in name for name in products)
    assert not any("/encoder/" in name for name in products)

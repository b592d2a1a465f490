"""Each decoder, with PyTorch behind it, against the transformers pipeline or the task's own library."""

import json
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from scipy import stats
from sentence_transformers import CrossEncoder, SentenceTransformer
from sklearn import metrics
from transformers import pipeline

from hf_distill import DistillError, Predictor, distill, export_onnx, make_student, sentences
from hf_distill.compat import TRANSFORMERS_5
from hf_distill.inference import TorchPredictor
from hf_distill.serving.decoders.answers import Reading
from hf_distill.serving.decoders.entities import group_tags
from hf_distill.serving.pixels import open_image
from hf_distill.tasks import TASKS
from hf_distill.texts import join_words, word_spans
from tests import every_task, tiny, writers

TEXTS = ["the film was great, dull and xyzzy!", "okay", "It was a SUPERB plot. the cast was awful"]
LONG = " ".join(text for text, _ in tiny.reviews(12))


def answers(task, inputs, top_k="best", model=None, processor=None, max_length=None, **options):
    model, processor = model or every_task.teacher(task), processor or every_task.processor(task)
    predictor = TorchPredictor(TASKS[task], model, processor, TASKS[task].decoder(model, processor, max_length))
    accepted = list(map(predictor.decoder.accept, inputs))
    return predictor.decoder.respond(accepted, predictor._in_batches(32), top_k, **options)


def assert_alike(ours, theirs, ignored=()):
    if isinstance(ours, list):
        assert len(ours) == len(theirs)
        for each in zip(ours, theirs):
            assert_alike(*each, ignored)
    else:
        assert {name: theirs[name] for name in ours.keys() - {*ignored}} == pytest.approx(
            {name: ours[name] for name in ours.keys() - {*ignored}}, abs=1e-4
        )


def stock(task, **options):
    return pipeline(TASKS[task].pipeline_tag, str(every_task.saved_teacher(task)), **options)


def test_entities_equal_the_pipelines():
    ours = answers("token-classification", TEXTS)
    assert_alike(ours, stock("token-classification", aggregation_strategy="first")(TEXTS), ignored=["word"])
    assert any(ours)
    assert all(each["word"] == text[each["start"] : each["end"]] for text, found in zip(TEXTS, ours) for each in found)


def test_a_long_text_is_tagged_to_its_end_by_the_window_that_has_most_context():
    task, tokenizer = TASKS["token-classification"], tiny.tokenizer()
    model = every_task.teacher(task.name).eval()
    (tagged,) = TorchPredictor(task, model, tokenizer, task.decoder(model, tokenizer, 16)).outputs([LONG])
    windows = tokenizer(LONG, truncation=True, max_length=16, stride=4, return_overflowing_tokens=True)["input_ids"]
    logits = [model(torch.tensor([ids])).logits[0, 1:-1].detach() for ids in windows]
    expected = torch.cat([logits[0][:2], *(each[2:12] for each in logits[:-1]), logits[-1][2:]])
    np.testing.assert_allclose(tagged.logits, expected, atol=1e-4)
    assert len(tagged.words) == len(LONG.split())


@pytest.mark.parametrize(
    ("tags", "entities"),
    [
        ("B-A I-A O I-A B-A I-B", [("A", 0, 1), ("A", 3, 3), ("A", 4, 4), ("B", 5, 5)]),
        ("S-A S-A B-A E-A I-A U-B", [("A", 0, 0), ("A", 1, 1), ("A", 2, 3), ("A", 4, 4), ("B", 5, 5)]),
        ("PER PER O LOC", [("PER", 0, 1), ("LOC", 3, 3)]),
    ],
)
def test_every_scheme_of_tags_is_grouped(tags, entities):
    assert group_tags(tags.split()) == entities


def test_words_in_any_script():
    text = "cafe\u0301 हिंदी 北京U.S.👍🏽x"
    assert [text[slice(*span)] for span in word_spans(text)] == ["cafe\u0301", "हिंदी", "北", "京", *"U.S.", "👍🏽", "x"]
    assert join_words(["北", "京", "，", "NBA", "is"]) == ("北京， NBA is", [(0, 1), (1, 2), (2, 3), (4, 7), (8, 10)])


@pytest.mark.skipif(TRANSFORMERS_5, reason="transformers 5 has no such pipeline")
@pytest.mark.parametrize("impossible", [False, True])
def test_answers_equal_the_pipelines_over_several_windows(impossible):
    inputs = [{"question": "was it dull", "context": context} for context in (LONG, *TEXTS)]
    options = {"top_k": 2, "max_answer_len": 15, "handle_impossible_answer": impossible}
    theirs = [stock("question-answering")(**each, max_seq_len=32, **options) for each in inputs[:1] + inputs[3:]]
    assert_alike(answers("question-answering", inputs[:1] + inputs[3:], max_length=32, **options), theirs)


def test_the_best_answer_is_the_best_span_of_the_context():
    model, context = every_task.teacher("question-answering").eval(), "the film was great and very dull"
    outputs = model(**tiny.tokenizer()("was it", context, return_tensors="pt"))
    starts, ends = (each[0, [0, *range(4, 11)]].softmax(0)[1:] for each in (outputs.start_logits, outputs.end_logits))
    score, first, last = max((starts[i].item() * ends[j].item(), i, j) for j in range(7) for i in range(j + 1))
    (ours,) = answers("question-answering", [("was it", context)])
    assert (ours["answer"], ours["score"]) == (
        " ".join(context.split()[first : last + 1]),
        pytest.approx(score, abs=1e-5),
    )
    assert answers("question-answering", [(LONG, ""), (LONG, LONG)])[0]["answer"] == ""


def test_labels_and_scores_equal_the_pipelines():
    theirs = stock("multi-label")(TEXTS, top_k=None)
    assert_alike(answers("multi-label", TEXTS, None), theirs)
    assert_alike(
        answers("multi-label", TEXTS), [[each for each in labels if each["score"] >= 0.5] for labels in theirs]
    )
    assert_alike(answers("regression", TEXTS), stock("regression")(TEXTS, function_to_apply="none"))


def test_a_ranking_equals_the_cross_encoders():
    theirs = CrossEncoder(str(every_task.saved_teacher("reranking")), activation_fn=torch.nn.Identity()).rank(
        "great", TEXTS
    )
    assert_alike(answers("reranking", [{"query": "great", "documents": TEXTS}, ("great", TEXTS)]), [theirs] * 2)


def test_masks_equal_the_pipelines():
    texts = ["the [MASK] was great", "[MASK] film [MASK]"]
    assert_alike(answers("masked-lm", texts, 3), stock("masked-lm")(texts, top_k=3))
    with pytest.raises(DistillError, match=r"has no \[MASK\]"):
        answers("masked-lm", ["the film"])
    with pytest.raises(DistillError, match="past the 64 tokens"):
        answers("masked-lm", [f"{LONG} [MASK]"])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ViT", {"size": {"height": 24, "width": 20}}),
        ("ConvNext", {"size": {"shortest_edge": 24}, "crop_pct": 0.875}),
        ("Bit", {"size": {"shortest_edge": 30}, "crop_size": {"height": 24, "width": 24}}),
    ],
)
def test_images_equal_the_pipelines(kind, options):
    processor = (
        getattr(transformers, f"{kind}ImageProcessorPil", None) or getattr(transformers, f"{kind}ImageProcessor")
    )(**options)
    images = [every_task.picture("bad", 0).resize(size) for size in ((61, 37), (20, 45))]
    images[1].convert("L").save("grey.png")
    model, inputs = every_task.resnet().eval(), [images[0], "grey.png"]
    theirs = pipeline("image-classification", model, image_processor=processor)(inputs, top_k=2)
    assert_alike(answers("image-classification", inputs, 2, model, processor), theirs)


def sentence_model(folder, modes, dense):
    """As sentence-transformers itself saves one."""
    from sentence_transformers.sentence_transformer import modules

    encoder = modules.Transformer(str(every_task.saved_teacher("embeddings", "encoder")), max_seq_length=12)
    last = [modules.Dense(24 * len(modes), 10), modules.Normalize()] if dense else []
    SentenceTransformer(modules=[encoder, modules.Pooling(24, pooling_mode=modes), *last]).save(
        folder, create_model_card=False
    )
    return folder


@pytest.mark.parametrize(
    ("modes", "dense"),
    [(["mean"], False), (["cls", "max"], True), (["lasttoken", "weightedmean", "mean_sqrt_len_tokens"], True)],
)
def test_embeddings_equal_those_of_sentence_transformers_and_a_student_loads_there(modes, dense):
    folder, task = sentence_model("teacher", modes, dense), TASKS["embeddings"]
    tokenizer, shortened = task.load_processor(folder), SentenceTransformer(folder)
    shortened.max_seq_length = 8
    for source, reference in ((folder, SentenceTransformer(folder)), (shortened, shortened)):
        theirs = reference.encode([*TEXTS, LONG])
        np.testing.assert_allclose(
            answers("embeddings", [*TEXTS, LONG], model=task.load(source), processor=tokenizer), theirs, atol=1e-5
        )

    for student in (make_student(folder, 2), every_task.model("embeddings", architecture="electra")):
        trainer = every_task.trained("embeddings", model=student, teacher_model=folder, processing_class=tokenizer)
        trainer.save_model("student")
        ours = answers("embeddings", TEXTS, model=trainer.model, processor=tokenizer)
        np.testing.assert_allclose(SentenceTransformer("student").encode(TEXTS), ours, atol=1e-5)
        assert ours.shape[1] == theirs.shape[1]
        assert (np.abs(np.linalg.norm(ours, axis=1) - 1).max() < 1e-5) == dense
    served = Predictor.from_pretrained(export_onnx("student"), quantized=False)
    np.testing.assert_allclose(served(TEXTS), ours, atol=1e-4)
    assert served(TEXTS[0]).shape == (theirs.shape[1],)


def test_a_students_folder_keeps_the_teachers_limit_prompts_and_width():
    teacher = SentenceTransformer(sentence_model("plain", ["mean"], False), prompts={"query": "a "}, truncate_dim=8)
    teacher.set_pooling_include_prompt(False)
    teacher.save("teacher", create_model_card=False)
    every_task.trainer("embeddings", model=make_student("teacher"), teacher_model="teacher").save_model("student")
    ours, theirs = (each.encode([LONG], prompt_name="query") for each in (SentenceTransformer("student"), teacher))
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("architecture", ["t5", "qwen3", "gemma2"])
def test_an_embedder_that_was_made_of_a_language_model_is_distilled_as_an_embedder(architecture):
    from sentence_transformers.sentence_transformer import modules

    window = {"sliding_window": 3} if architecture == "gemma2" else {}
    network = writers.teacher(architecture, vocab_size=len(tiny.VOCABULARY), **window)
    tiny.save(network, "start", tiny.tokenizer(kind="T5"))
    teacher = SentenceTransformer(modules=[modules.Transformer("start"), modules.Pooling(24, pooling_mode="lasttoken")])
    teacher.save("teacher", create_model_card=False)
    if architecture != "t5":  # as released embedders have it
        network.config.save_pretrained("teacher")
    Path("texts.txt").write_text("\n".join(text for text, _ in tiny.reviews(40)))
    student = distill("teacher", None, "texts.txt", "run", student_layers=2, max_steps=1, threads=1).student_dir
    np.testing.assert_allclose(
        answers("embeddings", TEXTS, model=TASKS["embeddings"].load("teacher"), processor=teacher.tokenizer),
        teacher.encode(TEXTS),
        atol=1e-4,
    )
    np.testing.assert_allclose(
        Predictor.from_pretrained(student, quantized=False)(TEXTS),
        SentenceTransformer(str(student)).encode(TEXTS),
        atol=1e-3,
    )


def test_offline_an_embedder_is_not_taken_to_pool_by_its_mean(hub, monkeypatch):
    hub.host("tester/pooled", Path(sentence_model("teacher", ["cls"], False)))
    hub.host("tester/unpooled", Path(every_task.saved_teacher("embeddings", "bare")))
    model, task = transformers.AutoModel.from_pretrained("tester/pooled"), TASKS["embeddings"]
    task.load("tester/unpooled")
    monkeypatch.setattr(sentences, "hf_hub_download", partial(sentences.hf_hub_download, local_files_only=True))
    assert task.load("tester/unpooled").sentence_head.layout["pooling"] == ["mean"]
    with pytest.raises(DistillError, match="Cannot ask the Hub"):
        task.load(model)


@pytest.mark.parametrize(
    ("file", "settings", "message"),
    [
        ("config_sentence_transformers.json", {"default_prompt_name": "query"}, "default prompt"),
        ("2_Dense/config.json", {"use_residual": True}, "residual connection"),
    ],
)
def test_a_sentence_model_that_would_be_served_differently_is_refused(file, settings, message):
    path = Path(sentence_model("teacher", ["mean"], True), file)
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(DistillError, match=message):
        make_student("teacher", 1)


@pytest.mark.parametrize("is_uncased", [True, False])
def test_a_sentence_model_may_lower_case_what_its_tokenizer_would(is_uncased):
    folder = sentence_model("teacher", ["mean"], False)
    Path(folder, "sentence_bert_config.json").write_text(json.dumps({"do_lower_case": True}))
    tiny.tokenizer(do_lower_case=is_uncased).save_pretrained(folder)
    with nullcontext() if is_uncased else pytest.raises(DistillError, match="lower-casing"):
        assert make_student(folder, 1).config.num_hidden_layers == 1


def test_a_student_with_robertas_positions_is_saved_with_the_length_that_it_can_read():
    task = TASKS["embeddings"]
    teacher, student = task.load(every_task.teacher(task.name)), every_task.model(task.name, architecture="roberta")
    teacher.config.max_seq_length = 8192
    task.adopt(student, [teacher])
    assert student.config.max_seq_length == 63  # of 64 positions, which start after the padding index 0


def test_a_drawing_on_a_transparent_ground_is_seen_on_white():
    drawing = Image.fromarray(np.array([[[0, 0, 0, 255], [0, 0, 0, 0]]], np.uint8))
    assert np.asarray(open_image(every_task.png(drawing))).tolist() == [[[0, 0, 0], [255, 255, 255]]]
    with pytest.raises(DistillError, match="no known range"):
        open_image(Image.fromarray(np.array([[0.2, 0.9]], np.float32)))


def test_scores_equal_those_of_scipy_and_scikit_learn():
    random = np.random.default_rng(0)
    first, second = random.integers(6, size=(2, 50)).astype(float)
    weights, task = random.integers(3, size=50), TASKS["regression"]
    one, other = np.repeat(first, weights), np.repeat(second, weights)
    expected = [
        stats.spearmanr(one, other)[0],
        stats.pearsonr(one, other)[0],
        metrics.root_mean_squared_error(one, other),
    ]
    assert list(task.scores(task.tally(first, second, ()), weights).values()) == pytest.approx(expected)

    ours, gold = random.random((2, 50, 4)) < 0.3
    found = TASKS["multi-label"].score(*([tuple(np.flatnonzero(row)) for row in each] for each in (ours, gold)), "abcd")
    assert list(found.values()) == pytest.approx(
        [metrics.f1_score(gold, ours, average=kind) for kind in ("micro", "macro")]
    )

    scores, relevance = random.random((20, 14)), random.integers(3, size=(20, 14))
    ndcg = TASKS["reranking"].score(scores.tolist(), relevance.tolist(), ())["ndcg"]
    assert ndcg == pytest.approx(metrics.ndcg_score(relevance, scores, k=10))
    assert TASKS["reranking"].score([(3, 2, 1), (1, 1)], [(0, 0, 1), (1, 0)], ())["mrr"] == pytest.approx(
        (1 / 3 + 1 / 2) / 2
    )
    assert TASKS["reranking"].score([(3, 2, 1)], [(1, 2, 0)], ())["mrr"] == 1 / 2


def test_entity_and_answer_scores_by_hand():
    def tagged(*tags):
        return np.array([(index, index + 1, every_task.TAGS.index(tag)) for index, tag in enumerate(tags)])

    # One of three predicted entities is right, of two gold ones: a span that is too short does not count.
    ours, gold = tagged("B-BAD", "O", "B-GOOD", "B-BAD"), tagged("B-BAD", "I-BAD", "B-GOOD", "O")
    found = TASKS["token-classification"].score([ours], [gold], every_task.TAGS)
    assert found == pytest.approx({"f1": 0.4, "precision": 1 / 3, "recall": 1 / 2})

    ours = [((0, "The Denver Broncos!"),), ((0, "in Santa Clara"),), (), ((0, "x"),), ((0, "北京市。"),)]
    gold = [((0, "Panthers"), (0, "denver broncos")), ((0, "Santa Clara, California"),), (), (), ((0, "北京"),)]
    assert TASKS["question-answering"].score(ours, gold, ()) == pytest.approx(
        {"f1": (2 + 2 / 3 + 0.8) / 5, "exact_match": 0.4}
    )


def test_the_margin_for_no_answer_parts_the_questions_that_have_one_from_the_others():
    task = TASKS["question-answering"]
    decoder = task.decoder(every_task.teacher(task.name), tiny.tokenizer(), None)
    # The one span scores 0.01, and "no answer" leads it by 1, 2, 4 and 5. A margin of 0 would answer none.
    window = np.array([[0, 4]]), np.full((2, 1), 0.1)
    readings = [Reading("dull", [window], 0.01 * np.exp(lead)) for lead in (1, 2, 4, 5)]

    tuned = task.calibrate(decoder, readings, [((0, "dull"),)] * 2 + [()] * 2)

    assert tuned == {"null_margin": pytest.approx(3)}
    decoder.settings |= tuned
    assert [each["answer"] for each in decoder.answers((), readings, "best")] == ["dull", "dull", "", ""]


def test_thresholds_are_those_that_give_the_best_f1():
    task, model = TASKS["multi-label"], every_task.teacher("multi-label")
    decoder, random = task.decoder(model, tiny.tokenizer()), np.random.default_rng(0)
    truth = random.random((400, 3)) < [0.4, 0.4, 0.02]
    logits, gold = truth * 2.0 + random.random((400, 3)) + [-4, 1, -1], [tuple(np.flatnonzero(row)) for row in truth]
    before = task.score(task.decide(decoder, logits), gold, "abc")["micro_f1"]
    decoder.settings |= task.calibrate(decoder, logits, gold)
    assert before < 0.6 < 0.97 < task.score(task.decide(decoder, logits), gold, "abc")["micro_f1"]

"""Teachers and students of different families, tokenizers and sizes of image."""

import json
from pathlib import Path

import datasets
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from tokenizers import models, pre_tokenizers, processors, trainers

from hf_distill import DistillError, Predictor, distill, export_onnx
from hf_distill.cli import main
from hf_distill.inference import TorchPredictor
from hf_distill.serving.manifest import read_manifest
from hf_distill.tasks import TASKS
from tests import every_task, tiny

TEXT = "Zoë met 北京大学 😀 at the cafe\u0301 in Zürich 👍🏽!"


def learnt_tokenizer(kind):
    """Bytes, as RoBERTa has them; pieces with their space, as XLM-R; or WordPiece, which strips accents."""
    if kind == "wordpiece":
        return tiny.tokenizer((*tiny.VOCABULARY, *"北京大学"))
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    backend = tokenizers.Tokenizer(models.BPE(unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(False) if kind == "bytes" else pre_tokenizers.Metaspace()
    alphabet = pre_tokenizers.ByteLevel.alphabet() if kind == "bytes" else [*"abcdefghijklmnopqrstuvwxyz"]
    size = len(alphabet) + (16 if kind == "bytes" else 30)
    backend.train_from_iterator(
        [TEXT, "北京 北京 the the"],
        trainers.BpeTrainer(vocab_size=size, special_tokens=special, initial_alphabet=alphabet, show_progress=False),
    )
    backend.post_processor = processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2), kind == "bytes", False)
    names = dict(zip(("pad_token", "unk_token", "cls_token", "sep_token"), special))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **names
    )


class Pointer(torch.nn.Module):
    """A teacher whose outputs tell the position of their token, or point at one."""

    def __init__(self, at=None):
        super().__init__()
        self.unused, self.at = torch.nn.Parameter(torch.zeros(1)), at

    def forward(self, input_ids, attention_mask):
        places = torch.arange(input_ids.shape[1]).expand(input_ids.shape)
        if self.at is None:
            return places[..., None].expand(-1, -1, len(every_task.TAGS)).float()
        return torch.stack([30.0 * (places == place) for place in self.at], -1)


def outputs_for(task, example, student, teacher, model):
    options = {"processing_class": student, "teacher_processing_class": teacher, "teacher_model": model, "task": task}
    network = every_task.model(task, vocab_size=len(student), max_position_embeddings=128)
    trainer = every_task.trainer(task, model=network, train_dataset=[example], **options)
    return trainer.teacher_outputs(tiny.first_batch(trainer))


PAIRS = pytest.mark.parametrize(
    ("student", "teacher"),
    [("wordpiece", "bytes"), ("bytes", "pieces"), ("pieces", "wordpiece"), ("wordpiece", "pieces")],
)


@PAIRS
def test_each_word_gets_the_tag_of_the_teachers_token_for_its_first_character(student, teacher):
    student, teacher = learnt_tokenizer(student), learnt_tokenizer(teacher)
    ours, theirs = student(TEXT), teacher(TEXT)
    places = outputs_for("token-classification", {"text": TEXT, **ours}, student, teacher, Pointer()).logits[0, :, 0]
    for word in ("Zoë", "met", "北", "大", "😀", "cafe", "Zürich", "👍"):
        position = ours.char_to_token(TEXT.index(word))
        start = max(ours.token_to_chars(position).start, TEXT.rfind(" ", 0, TEXT.index(word)) + 1)
        # A token that is only the space before a word opens that word.
        assert 0 <= theirs.char_to_token(start) - places[position] <= 1, word
        opened = theirs.token_to_chars(int(places[position]))
        assert opened.end > start or not TEXT[opened.start : opened.end].strip(), word


@PAIRS
@pytest.mark.parametrize("answer", ["北京大学", "Zürich", "😀"])
def test_the_teachers_answer_is_the_same_text_on_the_students_tokens_of_a_window(student, teacher, answer):
    student, teacher, question = learnt_tokenizer(student), learnt_tokenizer(teacher), "the"
    context, start = "the " * 60 + TEXT, TEXT.index(answer)
    sizes = {"max_length": len(student(question, context)["input_ids"]) - 50, "stride": len(student(TEXT)["input_ids"])}
    returned = {"return_overflowing_tokens": True, "return_offsets_mapping": True}
    windows = student(question, context, truncation="only_second", **sizes, **returned)
    offsets, segments = windows["offset_mapping"][-1], windows.sequence_ids(len(windows["input_ids"]) - 1)
    seen = context[offsets[segments.index(1)][0] :]
    shift, theirs = len(seen) - len(TEXT), teacher(question, seen)
    covering = [
        n
        for n, (a, b) in enumerate(theirs.encodings[0].offsets)
        if a < shift + start + len(answer) and b > shift + start
    ]
    at = [n for n in covering if theirs.sequence_ids()[n] == 1]
    example = {
        "question": question,
        "context": context,
        **{name: windows[name][-1] for name in ("input_ids", "attention_mask", "offset_mapping")},
    }

    outputs = outputs_for("question-answering", example, student, teacher, Pointer((at[0], at[-1])))

    first, last = (offsets[outputs[name][0].argmax()] for name in ("start_logits", "end_logits"))
    assert context[first[0] : last[1]].strip() == answer
    assert outputs["start_logits"].softmax(-1).max() > 0.99


class Tagger(torch.nn.Module):
    """A teacher that gives each token these logits."""

    def __init__(self, logits):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.tensor(logits).float())

    def forward(self, input_ids, attention_mask):
        return self.logits.expand(*input_ids.shape, -1)


def tags_taught(text, classes, logits):
    """By a teacher that has one token for each spaced word."""
    backend = tokenizers.Tokenizer(models.WordLevel({"[PAD]": 0, "[UNK]": 1}, "[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    teacher = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]")
    student, task = tiny.tokenizer((*tiny.VOCABULARY, *"北京大", "ber", "##lin")), "token-classification"
    options = {"processing_class": student, "teacher_processing_class": teacher, "teacher_model": Tagger(logits)}
    network = every_task.model(task, classes=classes, vocab_size=len(student))
    trainer = every_task.trainer(task, model=network, train_dataset=[{"text": text, **student(text)}], **options)
    return trainer.teacher_outputs(tiny.first_batch(trainer)).logits[0, 1:-1]


@pytest.mark.parametrize(
    ("scheme", "said", "text", "taught"),
    [
        ("BI", "B", "北京大 北", "BIIB"),
        ("BI", "I", "北京", "II"),
        ("BIES", "S", "北京大 北", "BIES"),
        ("BIES", "E", "北京", "IE"),
        ("BIES", "S", "berlin", "SS"),
    ],
)
def test_words_in_one_token_of_the_teachers_are_taught_as_one_entity(scheme, said, text, taught):
    logits = tags_taught(
        text, ["O", *(f"{each}-LOC" for each in scheme)], [0, *(5 * (each == said) for each in scheme)]
    )
    assert "".join(f"O{scheme}"[number] for number in logits.argmax(-1)) == taught


def test_a_word_that_goes_on_gets_the_chance_of_beginning_too():
    logits = tags_taught("北京", ["O", "B-LOC", "I-LOC"], np.log([1, 6, 3]))
    torch.testing.assert_close(logits.exp(), torch.tensor([[1.0, 6, 3], [1, 1, 9]]))


@pytest.mark.parametrize("gap", ["\n", "\t", "\r\n", " \n", "\n\n", "\xa0"])
def test_a_word_after_a_line_end_is_read_from_its_own_token(gap):
    task, tokenizer, text = TASKS["token-classification"], learnt_tokenizer("bytes"), f"at{gap}Zoë"
    decoder = task.decoder(every_task.teacher(task.name), tokenizer, None)
    (tagged,) = TorchPredictor(task, Pointer(), tokenizer, decoder).outputs([text])
    assert tagged.logits[:, 0].tolist() == [tokenizer(text).char_to_token(text.index(each)) for each in "aZ"]


def test_a_line_end_that_is_read_as_a_space_opens_its_word_as_a_space_does():
    task, tokenizer = TASKS["token-classification"], learnt_tokenizer("pieces")
    tokenizer.backend_tokenizer.normalizer = tokenizers.normalizers.Replace("\n", " ")  # as DeBERTa's
    assert tokenizer.tokenize("a\nq")[-2:] == ["▁", "q"]
    decoder = task.decoder(every_task.teacher(task.name), tokenizer, None)
    spaced, broken = TorchPredictor(task, Pointer(), tokenizer, decoder).outputs(["a q", "a\nq"])
    assert broken.logits.tolist() == spaced.logits.tolist()


@pytest.mark.parametrize("task", ["token-classification", "question-answering"])
@pytest.mark.parametrize("student", ["bytes", "plain"])
def test_another_kind_of_student_goes_from_the_command_to_its_served_answers(task, student):
    teacher, data = every_task.saved_teacher(task), every_task.write(task)
    if student == "plain":
        network = every_task.BiLSTM(len(every_task.TAGS) if task == "token-classification" else 2, by_token=True)
        distill(teacher, network, data, "run", max_steps=3, threads=1, baseline=False)
    else:
        tokenizer = learnt_tokenizer(student)
        sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 400}
        folder = tiny.save(every_task.model(task, architecture="roberta", **sizes), "start", tokenizer)
        given = ["--teacher", teacher, "--student", folder, "--data", data, "--task", task, "--output_dir", "run"]
        main(["run", *map(str, given), "--max_steps", "3", "--threads", "1", "--no_baseline"])

    report = json.loads(Path("run/report.json").read_text())
    assert report["task"] == task
    text, predictor = "the film was superb", Predictor.from_pretrained("run/student")
    if task == "token-classification":  # after three steps it may find no entity, but it tags each word
        (tagged,) = predictor.outputs([text])
        assert [text[start:end] for start, end in tagged.words] == text.split()
        assert tagged.logits.shape == (4, len(every_task.TAGS))
    else:
        (answer,) = predictor([("was it", text)])
        assert answer["answer"] == text[answer["start"] : answer["end"]]


@pytest.mark.parametrize("batched", [True, False])
def test_a_pair_may_lack_its_second_text(batched):
    texts = datasets.Dataset.from_dict(
        {"text": ["the film", "a plot"], "text_pair": ["", "was dull"], "labels": [0, 1]}
    )
    rows, own = (
        texts.map(lambda row: tiny.tokenizer()(row["text"], row["text_pair"]), batched=batched),
        learnt_tokenizer("pieces"),
    )
    teacher = tiny.teacher().eval()
    trainer = tiny.trainer(teacher_model=teacher, teacher_processing_class=own, train_dataset=rows)
    expected = teacher(**own(texts["text"][:], texts["text_pair"][:], padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(trainer.teacher_outputs(tiny.first_batch(trainer))["logits"], expected)


def test_a_window_without_its_offsets_is_refused():
    student, teacher = learnt_tokenizer("wordpiece"), learnt_tokenizer("bytes")
    rows = [{"text": text, **student("the film")} for text in ["the film"] * 8 + ["it was the film"]]
    options = {"teacher_model": Pointer(), "teacher_processing_class": teacher, "processing_class": student}
    with pytest.raises(DistillError, match="keep its `offset_mapping`"):
        every_task.trained("token-classification", train_dataset=rows, **options)


@pytest.mark.parametrize("task", ["token-classification", "question-answering", "reranking", "embeddings"])
def test_roberta_teaches_bert_its_outputs_and_its_hidden_states(task):
    tokenizer = learnt_tokenizer("bytes")
    teacher = every_task.teacher(task, architecture="roberta", vocab_size=len(tokenizer), max_position_embeddings=400)
    options = {"teacher_model": teacher, "teacher_processing_class": tokenizer, "hidden_weight": 1, "alpha": 1}
    trainer = every_task.trained(task, num_train_epochs=8, optim="adamw_torch", learning_rate=0.01, **options)
    for name in ("soft_loss", "hidden_loss"):
        assert tiny.logged(trainer, name)[-1] < 0.9 * tiny.logged(trainer, name)[0]


def test_a_masked_lm_needs_the_teachers_tokenizer():
    with pytest.raises(DistillError, match="Use the teacher's tokenizer"):
        every_task.trainer("masked-lm", teacher_processing_class=tiny.tokenizer(do_lower_case=False))


def test_bert_into_a_users_bilstm(trained_teacher):
    data = tiny.write_csv("reviews.csv", tiny.reviews(400))
    options = {"layer_map": [("lstm", 4)], "hidden_weight": 0.1, "learning_rate": 0.03, "num_train_epochs": 15}

    result = distill(trained_teacher, every_task.BiLSTM(), data, "run", threads=1, baseline=False, **options)

    assert result.metrics["int8"]["accuracy"] > 0.9
    assert (
        Predictor.from_pretrained("run/student")(["a superb film", "it was very very very dull"])[1]["label"] == "bad"
    )
    assert b"DynamicQuantizeLSTM" in Path("run/student/onnx/model_quantized.onnx").read_bytes()
    assert "PyTorch BiLSTM" in Path("run/student/README.md").read_text()
    with pytest.raises(DistillError, match=r"module=BiLSTM\(\)"):
        export_onnx("run/student", overwrite=True)
    with pytest.raises(DistillError, match=r"has 2 outputs\. Give it one for each of the 3"):
        distill(trained_teacher, every_task.BiLSTM(2), data, "other")


def test_an_imagenet_teacher_is_fine_tuned_on_a_folder_and_distilled_into_a_plain_cnn(hub):
    for index in range(150):
        label = tiny.CLASSES[index % 3]
        Path("photos", label).mkdir(parents=True, exist_ok=True)
        every_task.picture(label, index).save(f"photos/{label}/{index}.png")
    teacher = every_task.resnet({"id2label": {number: f"kind {number}" for number in range(1000)}})
    teacher.classifier[1].bias.data.fill_(0.1)
    tiny.save(teacher, "imagenet", every_task.processor("image-classification", 224))
    options = {
        "teacher_image_size": 32,
        "teacher_learning_rate": 0.02,
        "teacher_epochs": 8,
        "num_train_epochs": 15,
        "learning_rate": 0.01,
    }
    options |= {"layer_map": "3:2", "hidden_weight": 0.1, "per_device_train_batch_size": 16, "push_to_hub": True}

    student = every_task.cnn()
    student[1], student[4] = torch.nn.BatchNorm2d(6), torch.nn.BatchNorm2d(8)  # so few ReLUs may all die for a class

    result = distill("imagenet", student, "photos", "run", threads=1, baseline=False, **options)

    assert min(result.metrics[key]["accuracy"] for key in ("teacher", "int8")) > 0.9
    serving = read_manifest(result.student_dir)["serving"]
    assert (serving["image"]["size"], serving["validation"]["calibrated"]) == ([20, 20], True)
    assert Predictor.from_pretrained("tester/run")(["photos/good/2.png"])[0]["label"] == "good"
    assert json.loads(result.report_path.read_text())["robustness"] == []

    options |= {"teacher_image_size": 48, "push_to_hub": False}
    Path("again").mkdir()
    result.teacher_dir.rename("again/teacher")
    with pytest.raises(DistillError, match="already holds 'teacher'"):  # which it would reuse at the same size
        distill("imagenet", student, "photos", "again", threads=1, baseline=False, **options)


def test_an_imagenet_student_learns_the_teachers_classes_from_images_without_labels():
    task = "image-classification"
    student = every_task.resnet({"id2label": {number: f"kind {number}" for number in range(1000)}})
    student.classifier[1].bias.data.fill_(0.1)
    start = tiny.save(student, "imagenet", every_task.processor(task))
    options = {"label_column": "none", "max_steps": 1, "threads": 1}
    distill(every_task.saved_teacher(task), start, every_task.write(task), "run", **options)
    assert list(Predictor.from_pretrained("run/student").labels) == list(tiny.CLASSES)


def test_the_teacher_sees_a_users_own_crop_in_its_own_size_and_units():
    task, image = "image-classification", every_task.picture("good", 0).resize((4, 4)).resize((16, 16))
    ours, theirs = every_task.processor(task), every_task.processor(task, 24, image_mean=[0.1, 0.2, 0.3], resample=3)
    teacher, seen = every_task.resnet(), []
    teacher.register_forward_pre_hook(lambda _, args, kwargs: seen.append(kwargs["pixel_values"]), with_kwargs=True)
    rows = datasets.Dataset.from_dict({"pixel_values": list(ours([image, image])["pixel_values"]), "label": [0, 1]})
    every_task.trained(task, teacher_model=teacher, teacher_processing_class=theirs, train_dataset=rows)
    np.testing.assert_allclose(seen[0][0], theirs(image)["pixel_values"][0], atol=0.03)

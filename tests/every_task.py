"""For each task: tiny models, rows as a user's file has them, and a data set as the stock Trainer takes it."""

import io
import json
import random
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers
from PIL import Image
from torch import nn

from hf_distill.tasks import TASKS
from tests import tiny, writers

TAGS = ["O", "B-BAD", "I-BAD", "B-GOOD", "I-GOOD"]
OUTPUTS = {
    "text-classification": {},
    "multi-label": {"problem_type": "multi_label_classification"},
    "regression": {"classes": 1},
    "reranking": {"classes": 1},
    "token-classification": {"classes": TAGS},
    "question-answering": {"classes": 2},
    "embeddings": {},
    "masked-lm": {},
}
WRITERS = {"causal-lm": "llama", "seq2seq": "t5"}
NAMES = [*OUTPUTS, "image-classification", *WRITERS]
SIDE = 16


def model(task, layers=2, width=16, seed=0, architecture="bert", **options):
    torch.manual_seed(seed)
    if task in WRITERS:
        return writers.model(WRITERS[task], layers, width, seed)
    if task == "image-classification":
        sizes = {
            "num_hidden_layers": layers,
            "hidden_size": width,
            "intermediate_size": width,
            "num_attention_heads": 2,
        }
        config = transformers.ViTConfig(image_size=SIDE, patch_size=8, initializer_range=0.3, **sizes, **_classes())
        return transformers.ViTForImageClassification(config)
    config = tiny.model(architecture, layers, width, **OUTPUTS[task] | options).config
    torch.manual_seed(seed)
    network = TASKS[task].model_class.from_config(config)
    if task == "embeddings":
        network.config.architectures = None
    return network


def teacher(task, **options):
    return model(task, **{"layers": 4, "width": 24, "seed": 1} | options)


def resnet(classes=None):
    torch.manual_seed(0)
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 12], "depths": [1, 1], "layer_type": "basic"}
    return transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes, **classes or _classes()))


def cnn():
    torch.manual_seed(0)
    blocks = [nn.Conv2d(3, 6, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Conv2d(6, 8, 3), nn.ReLU()]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))


class BiLSTM(nn.Module):
    def __init__(self, outputs=3, by_token=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head, self.by_token = nn.Embedding(len(tiny.VOCABULARY), 8), nn.Linear(16, outputs), by_token
        self.lstm = nn.LSTM(8, 8, batch_first=True, bidirectional=True)

    def forward(self, input_ids, attention_mask):
        lengths = attention_mask.sum(1).cpu()
        packed = nn.utils.rnn.pack_padded_sequence(self.embed(input_ids), lengths, True, enforce_sorted=False)
        states = nn.utils.rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0]
        return self.head(states if self.by_token else states.sum(1) / attention_mask.sum(1, keepdim=True))


def _classes():
    return {"id2label": dict(enumerate(tiny.CLASSES))}


def processor(task, side=SIDE, **options):
    if task in WRITERS:
        return writers.tokenizer(ends_texts=task == "seq2seq")
    if task != "image-classification":
        return tiny.tokenizer()
    kind = getattr(transformers, "ViTImageProcessorPil", None) or transformers.ViTImageProcessor
    return kind(size={"height": side, "width": side}, **options)


def saved_teacher(task, folder="teacher"):
    return tiny.save(teacher(task), folder, processor(task))


def picture(label, seed):
    """Noise, with more of the colour that gives the class away."""
    pixels = np.random.default_rng(seed).integers(128, size=(SIDE + 4, SIDE + 4, 3), dtype=np.uint8)
    pixels[..., tiny.CLASSES.index(label)] += 100
    return Image.fromarray(pixels)


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def rows(task, count, seed=0):
    if task in WRITERS:
        return writers.pairs(count, seed)
    reviews, made, generator = tiny.reviews(count, seed), [], random.Random(seed)
    for index, (text, label) in enumerate(reviews):
        words, other = text.split(), reviews[index - 1][0]
        cue = next(word for word in words if word in tiny.CUES[label])
        tags = [f"B-{label.upper()}" if word == cue and label != "fine" else "O" for word in words]
        answers = (
            {"text": [cue], "answer_start": [text.index(cue)]} if label != "fine" else {"text": [], "answer_start": []}
        )
        candidates = [text, other, reviews[(index - 2) % count][0]][: 2 + index % 2]
        made.append(
            {
                "text-classification": {"text": text, "label": label},
                "multi-label": {"text": text, "labels": [label, *(["fine"] * ("film" in words and label != "fine"))]},
                "regression": {"text": text, "score": tiny.CLASSES.index(label) + generator.random()},
                "reranking": {
                    "query": f"{cue} {other}",
                    "documents": candidates,
                    "labels": [1, 0, 0][: len(candidates)],
                },
                "token-classification": {"tokens": words, "ner_tags": tags},
                "question-answering": {"question": "was it", "context": text, "answers": answers},
                "embeddings": {"sentence1": text, "sentence2": other, "score": 5 * generator.random()},
                "masked-lm": {"text": text},
                "image-classification": {"image": f"{seed}-{index}.png", "label": label},
            }[task]
        )
    return made


def write(task, count=80, path="data.jsonl", seed=0):
    made = rows(task, count, seed)
    for index, row in enumerate(made):
        if "image" in row:
            picture(row["label"], [seed, index]).save(Path(path).with_name(row["image"]))
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in made))
    return Path(path)


def dataset(task, count=16, using=None):
    """Every third row has no label, where a row can do without."""
    if task in WRITERS:
        return datasets.Dataset.from_list(rows(task, count))
    examples = [_example(task, row, index, using or tiny.tokenizer()) for index, row in enumerate(rows(task, count))]
    for example in examples[::3]:
        for name in example.keys() & {"labels", "start_positions", "end_positions"}:
            example[name] = (np.array(example[name]) * 0 - 100).tolist()
    return datasets.Dataset.from_list(examples)


def _example(task, row, index, tokenizer):
    if task == "image-classification":
        return {"image": picture(row["label"], index), "labels": tiny.CLASSES.index(row["label"])}
    if task == "token-classification":
        encoded = tokenizer(row["tokens"], is_split_into_words=True)
        words = encoded.word_ids()
        first = [word is not None and word != before for word, before in zip(words, [None, *words])]
        labels = [TAGS.index(row["ner_tags"][word]) if opens else -100 for word, opens in zip(words, first)]
        return {"tokens": row["tokens"], **encoded, "labels": labels}
    if task == "question-answering":
        encoded, answers = tokenizer(row["question"], row["context"]), row["answers"]
        ends = [(start, start + len(text) - 1) for start, text in zip(answers["answer_start"], answers["text"])]
        start, end = (encoded.char_to_token(each, sequence_index=1) for each in ends[0]) if ends else (0, 0)
        return {
            "question": row["question"],
            "context": row["context"],
            **encoded,
            "start_positions": start,
            "end_positions": end,
        }
    if task == "reranking":
        return {**row, **tokenizer([row["query"]] * len(row["documents"]), row["documents"])}
    if task == "embeddings":
        texts = [row["sentence1"], row["sentence2"]][: 2 - (index % 3 == 0)]
        return {"text": texts, **tokenizer(texts), "labels": row["score"] / 5}
    labels = {
        "text-classification": lambda: {"labels": tiny.CLASSES.index(row["label"])},
        "multi-label": lambda: {"labels": [float(name in row["labels"]) for name in tiny.CLASSES]},
        "regression": lambda: {"labels": row["score"]},
        "masked-lm": dict,
    }
    return {"text": row["text"], **tokenizer(row["text"]), **labels[task]()}


def hooked_loss(task):
    """A term on a feature that a hook captures, where the task has one."""
    return {"cosine" if task in WRITERS else "minilm": 1.0}


def trainer(task, count=16, /, **options):
    given = {"model": model(task), "teacher_model": teacher(task), "processing_class": processor(task)}
    return tiny.trainer(**given | {"train_dataset": dataset(task, count)} | options)


def trained(task, count=16, /, **options):
    result = trainer(task, count, **options)
    result.train()
    return result

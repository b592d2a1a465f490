"""Tiny models, data and trainers."""

import copy
import csv
import os
import random
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import datasets
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForSequenceClassification

from hf_distill import DistillationArguments, DistillationTrainer
from hf_distill.data import corpus
from hf_distill.data.sources import find_tables
from hf_distill.data.table import ReadOptions
from hf_distill.tasks import TASKS

ROOT = Path(__file__).parent.parent
NEEDS_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
CLASSES = ["bad", "fine", "good"]
CUES = {"bad": ["awful", "dull"], "fine": ["okay", "plain"], "good": ["great", "superb"]}
FILLERS = ["the", "film", "plot", "was", "very", "quite", "and", "cast", "a", "it"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLERS, *(c for each in CUES.values() for c in each)]
VOCABULARY += [*"bcdefghijklmnopqrstuvwxyz.,!", *(f"##{letter}" for letter in "abcdefghijklmnopqrstuvwxyz")]
ARCHITECTURES = ["bert", "roberta", "xlm-roberta", "distilbert", "deberta-v2", "electra", "modernbert"]


def tokenizer(vocabulary=tuple(VOCABULARY), kind="Bert", **options):
    return copy.deepcopy(_tokenizer(vocabulary, kind, **options))


@cache
def _tokenizer(vocabulary, kind, **options):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "vocab.txt").write_text("\n".join(vocabulary), encoding="utf-8")
        if kind != "Bert":
            options["model_input_names"] = ["input_ids", "attention_mask"]
        return transformers.BertTokenizerFast.from_pretrained(folder, **options)


def model(architecture="bert", layers=2, width=16, seed=0, classes=CLASSES, dropout=0.0, spread=0.3, **options):
    """The wide spread of the initial weights makes a tiny model react to its input."""
    sizes = {"vocab_size": len(VOCABULARY), "max_position_embeddings": 64, "initializer_range": spread}
    if architecture == "distilbert":
        sizes |= {"n_layers": layers, "dim": width, "n_heads": 2, "hidden_dim": 2 * width}
    else:
        sizes |= {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": 2}
        sizes |= {"intermediate_size": 2 * width}
    sizes |= {
        "electra": {"embedding_size": 8},
        "deberta-v2": {"pooler_hidden_size": width, "relative_attention": True, "position_buckets": 8,
                       "pos_att_type": ["p2c", "c2p"], "share_att_key": True},
        "modernbert": {"local_attention": 8, "cls_token_id": 2, "sep_token_id": 3,
                       "bos_token_id": 2, "eos_token_id": 3},
    }.get(architecture, {})  # fmt: skip
    names = {"num_labels": classes} if isinstance(classes, int) else {"id2label": dict(enumerate(classes))}
    config = AutoConfig.for_model(architecture, **{**sizes, **names, "pad_token_id": 0, **options})
    config.label2id = {name: index for index, name in config.id2label.items()}
    for name, value in config.to_dict().items():
        if "dropout" in name and value is not None:
            setattr(config, name, dropout)
    torch.manual_seed(seed)
    return AutoModelForSequenceClassification.from_config(config)


def teacher(architecture="bert", **options):
    return model(architecture, **{"layers": 4, "width": 24, "seed": 1, **options})


def pooling_at_the_end(architecture, **options):
    sizes = {
        "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "init_std": 0.3},
        "t5": {"d_ff": 16, "d_kv": 8, "num_decoder_layers": 1},
    }.get(architecture, {})
    return model(architecture, bos_token_id=2, eos_token_id=3, decoder_start_token_id=3, **sizes, **options)


def save(network, folder, with_tokenizer=None):
    network.save_pretrained(folder)
    (with_tokenizer or tokenizer()).save_pretrained(folder)
    return Path(folder)


def reviews(count, seed=0):
    """Distinct texts of 2 to 20 words, in which one word gives the class away."""
    generator, rows = random.Random(seed), {}
    while len(rows) < count:
        label = generator.choice(CLASSES)
        words = generator.choices(FILLERS, k=generator.randint(1, 19))
        words.insert(generator.randint(0, len(words)), generator.choice(CUES[label]))
        rows[" ".join(words)] = label
    return list(rows.items())


def write_csv(path, rows, header=("text", "label"), **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **options).writerows([header, *rows])
    return Path(path)


def read_corpus(data, task="text-classification", encoding="utf-8", sheet=None, text_column=None, label_column=None):
    tables, _ = find_tables(data, None, ReadOptions(encoding, sheet), "train")
    return corpus.read_corpus(
        tables, TASKS[task], Path(tempfile.mkdtemp(dir=".")), corpus.Named(text_column, None, label_column)
    )


def dataset(count=16, unlabelled_every=0, pairs=False, using=None):
    rows = reviews(count)
    columns = {"text": [text for text, _ in rows]}
    if pairs:
        columns["second"] = [text for text, _ in reviews(count, seed=1)]
    labels = [CLASSES.index(label) for _, label in rows]
    if unlabelled_every:
        labels[::unlabelled_every] = [-100] * len(labels[::unlabelled_every])
    return datasets.Dataset.from_dict({**columns, **(using or tokenizer())(*columns.values()), "labels": labels})


def learn(network, rows=None):
    rows = rows or reviews(192, seed=7)
    batch = tokenizer()([text for text, _ in rows], padding=True, return_tensors="pt")
    labels = torch.tensor([CLASSES.index(label) for _, label in rows])
    optimizer = torch.optim.Adam(network.parameters(), 2e-3)
    for _ in range(150):
        optimizer.zero_grad()
        network(**batch, labels=labels).loss.backward()
        optimizer.step()
    assert network(**batch, labels=labels).loss < 0.3
    return network.eval()


def spoil_for_int8(network):
    """Give the pooler's input one huge feature that it ignores, so that int8 rounds all the others away."""
    network.bert.encoder.layer[-1].output.LayerNorm.bias.data[0] = 1e4
    network.bert.pooler.dense.weight.data[:, 0] = 0
    return network


def arguments(**options):
    """Plain SGD without clipping, since Adam and clipping would hide an error of scale."""
    defaults = {
        "output_dir": "out",
        "use_cpu": True,
        "optim": "sgd",
        "learning_rate": 0.05,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 0.0,
        "per_device_train_batch_size": 16,
        "num_train_epochs": 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return DistillationArguments(**defaults | options)


def trainer(kind=DistillationTrainer, **options):
    """Options that are fields of the arguments go there, and the others to the trainer."""
    fields = {name: options.pop(name) for name in list(options) if name in DistillationArguments.__dataclass_fields__}
    defaults = {"teacher_model": teacher(), "train_dataset": dataset(), "processing_class": tokenizer()}
    if "model_init" not in options:
        defaults["model"] = model()
    return kind(args=arguments(**fields), **defaults | options)


def trained(kind=DistillationTrainer, **options):
    result = trainer(kind, **options)
    result.train()
    return result


def first_batch(of):
    """The first rows, in order, as the trainer collates them."""
    return next(iter(of.get_test_dataloader(of.train_dataset)))


def loss(of):
    return of.compute_loss(of.model, first_batch(of)).item()


def weights(of):
    parts = [*of.model.parameters(), *(of.projectors.parameters() if getattr(of, "projectors", None) else ())]
    return torch.cat([part.detach().flatten().cpu() for part in parts])


def distance(first, second):
    return (weights(first) - weights(second)).abs().max().item()


def logged(of, name="loss"):
    return [entry[name] for entry in of.state.log_history if name in entry]


def count_rows(network):
    """A list that gains the batch size at each call of the model."""
    rows = []
    network.register_forward_pre_hook(lambda _, args, kwargs: rows.append(len(kwargs["input_ids"])), with_kwargs=True)
    return rows


def python(*words, check=True, executable=sys.executable, **options):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths, **options.pop("env", {})}
    command = [executable, *map(str, words)]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=400, **options)
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


def torchrun(*words, **options):
    """On the CPU, since two processes would need two GPUs."""
    options["env"] = NO_GPU | options.get("env", {})
    return python("-m", "torch.distributed.run", "--nproc_per_node=2", "--rdzv_backend=c10d",
                  "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1", *words, **options)  # fmt: skip

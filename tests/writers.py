"""Tiny language models, their tokenizers and their rows."""

import copy
from functools import cache

import datasets
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests import tiny

PAD, END, OPEN = range(3)
TEMPLATE = (
    "{% for message in messages %}<open>{{ message.role }}\n{{ message.content }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<open>assistant\n{% endif %}"
)
SIZE, CONTEXT = 320, 96
ENCODER_DECODERS = ("t5", "bart")
ODDITIES = {
    "gemma2": {"final_logit_softcapping": 2.0, "head_dim": 8},
    "cohere": {"logit_scale": 0.25},
    "granite": {"logits_scaling": 4.0},
    "qwen3": {"head_dim": 8},
    "t5": {"d_kv": 8, "d_ff": 32, "decoder_start_token_id": PAD, "initializer_factor": 1.0},
    "bart": {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "decoder_attention_heads": 2, "init_std": 0.3,
             "decoder_start_token_id": PAD, "forced_eos_token_id": None},
}  # fmt: skip


def tokenizer(size=SIZE, ends_texts=False):
    return copy.deepcopy(_tokenizer(size, ends_texts))


@cache
def _tokenizer(size, ends_texts):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, letters = ["<pad>", "<end>", "<open>"], pre_tokenizers.ByteLevel.alphabet()
    plan = trainers.BpeTrainer(vocab_size=size, special_tokens=special, initial_alphabet=letters, show_progress=False)
    core.train_from_iterator([text for text, _ in tiny.reviews(100)], plan)
    if ends_texts:
        core.post_processor = processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", END)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="<end>",
        model_input_names=["input_ids", "attention_mask"],
        **{"pad_token": "<pad>"} if ends_texts else {"chat_template": TEMPLATE},
    )


def tokenizer_for(network):
    return tokenizer(ends_texts=network.config.is_encoder_decoder)


def model(architecture="llama", layers=2, width=16, seed=0, **options):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": 2, "vocab_size": SIZE}
    sizes |= {"bos_token_id": None, "eos_token_id": END, "pad_token_id": PAD}
    if architecture in (*ENCODER_DECODERS, "mbart", "m2m_100"):
        sizes["num_decoder_layers" if architecture == "t5" else "decoder_layers"] = layers
    else:
        sizes |= {"initializer_range": 0.3}
        sizes |= {} if architecture == "gpt2" else {"intermediate_size": 2 * width, "num_key_value_heads": 1}
    sizes |= {} if architecture == "t5" else {"max_position_embeddings": CONTEXT}
    config = transformers.AutoConfig.for_model(architecture, **sizes | ODDITIES.get(architecture, {}) | options)
    config.update({name: 0.0 for name in config.to_dict() if "drop" in name})
    torch.manual_seed(seed)
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return kind.from_config(config).eval()


def teacher(architecture="llama", **options):
    return model(architecture, **{"layers": 4, "width": 24, "seed": 1} | options)


def save(network, folder):
    return tiny.save(network, folder, tokenizer_for(network))


def pairs(count=16, seed=0):
    return [{"prompt": text, "completion": f" {label} it was"} for text, label in tiny.reviews(count, seed)]


def chats(count=16):
    return [
        {"messages": [said("user", row["prompt"][:30]), said("assistant", row["completion"].strip())] * (1 + n % 2)}
        for n, row in enumerate(pairs(count))
    ]


def said(role, content):
    return {"role": role, "content": content}


def trainer(architecture="llama", rows=None, /, **options):
    student = options.get("model") or model(architecture)
    given = {"model": student, "teacher_model": teacher(architecture), "processing_class": tokenizer_for(student)}
    return tiny.trainer(**given | {"train_dataset": datasets.Dataset.from_list(rows or pairs())} | options)


def trained(architecture="llama", rows=None, /, **options):
    result = trainer(architecture, rows, **options)
    result.train()
    return result

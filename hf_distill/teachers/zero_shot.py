"""An NLI model as a classifier of any classes, without labels (Yin et al. 2019, arXiv:1909.00161)."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification

from hf_distill.calling import input_names, length_limit, only
from hf_distill.classes import class_names as classes_of
from hf_distill.classes import label_maps
from hf_distill.end_tokens import one_end_in_each_row
from hf_distill.errors import DistillError, listed
from hf_distill.models import ModelSource, load_model, load_tokenizer


class ZeroShotForSequenceClassification(nn.Module):
    """It reads one text's tokens. A class's logit is that of the text entailing the class's hypothesis."""

    def __init__(self, nli: Any, tokenizer: Any, classes: Sequence[str], template: str) -> None:
        super().__init__()
        self.nli, self.name_or_path, self.padding = nli, nli.name_or_path, tokenizer.pad_token_id
        self.entailment = _entailment(nli)
        hypotheses, alone = [template.replace("{}", name) for name in classes], tokenizer("a")["input_ids"]
        pairs = tokenizer(["a"] * len(classes), hypotheses)
        if any(ids[: len(alone)] != alone for ids in pairs["input_ids"]):
            raise DistillError("This tokenizer does not put a pair's second text last. Use another NLI model.")
        self.endings = [ids[len(alone) :] for ids in pairs["input_ids"]]
        self.second_segment = pairs["token_type_ids"][0][-1] if "token_type_ids" in pairs else None
        self.config = copy.deepcopy(nli.config)
        room = length_limit(nli, tokenizer) - max(map(len, self.endings))
        self.config.update(label_maps(classes) | {"hypotheses": hypotheses, "max_seq_length": room})

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        texts = [ids[real] for ids, real in zip(input_ids, attention_mask.bool())]
        room = self.config.max_seq_length  # a student with the same tokenizer may read more
        texts = [text if len(text) <= room else torch.cat([text[: room - 1], text[-1:]]) for text in texts]
        lengths, logits = attention_mask.sum(1, keepdim=True).clamp(max=room), []
        for ending in map(input_ids.new_tensor, self.endings):
            ids = pad_sequence([torch.cat([text, ending]) for text in texts], True, self.padding)
            places = torch.arange(ids.shape[1], device=ids.device)
            pairs = {"input_ids": ids, "attention_mask": (places < lengths + len(ending)).long()}
            if self.second_segment is not None:
                pairs["token_type_ids"] = (places >= lengths) * self.second_segment
            with one_end_in_each_row(self.nli, only(pairs, input_names(self.nli))) as even:
                logits.append(self.nli(**even).logits[:, self.entailment])
        return {"logits": torch.stack(logits, 1)}


def zero_shot_teacher(
    model: ModelSource, class_names: Sequence[str], hypothesis_template: str, tokenizer: Any = None
) -> ZeroShotForSequenceClassification:
    """A teacher with the scores of the zero-shot pipeline. Each class's name takes the place of the template's `{}`."""
    check_hypotheses(class_names, hypothesis_template)
    nli = load_model(model, AutoModelForSequenceClassification)
    if (tokenizer := tokenizer or load_tokenizer(nli)) is None:
        raise DistillError("The NLI model comes with no tokenizer. Save one in its folder, or pass it.")
    return ZeroShotForSequenceClassification(nli, tokenizer, class_names, hypothesis_template).eval()


def check_hypotheses(classes: Sequence[str] | None, template: str) -> None:
    if "{}" not in template:
        raise DistillError(f"hypothesis_template is {template!r}. Mark the class's place, as in 'This is about {{}}.'")
    if not classes or not 1 < len(classes) == len(set(classes)):
        raise DistillError("hypothesis_template needs two or more different classes. List them with --class_names.")


def _entailment(nli: Any) -> int:
    names = classes_of(nli) or []
    found = [index for index, name in enumerate(names) if name.lower().startswith("entail")]
    if len(found) != 1:
        raise DistillError(
            f"hypothesis_template needs an NLI model, with a class named entailment, and the teacher has "
            f"{listed(names)}. Use one such as facebook/bart-large-mnli."
        )
    return found[0]

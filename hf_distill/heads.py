"""What a model's head is built for, as far as its class or its stored config tells."""

import re
from dataclasses import dataclass

from torch import nn
from transformers import AutoConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from hf_distill.calling import within_peft
from hf_distill.models import ModelSource, load_stored
from hf_distill.sentences import HEAD, stored_modules

BARE = "Model"
KINDS = (BARE, "MaskedLM", "QuestionAnswering", *(f"{each}Classification" for each in ("Sequence", "Token", "Image")))
GENERATING = {
    **dict.fromkeys(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(), "CausalLM"),
    **dict.fromkeys(
        [*modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.values(), "T5WithLMHeadModel"], "Seq2SeqLM"
    ),
}
"""Their classes are named in many ways, such as GPT2LMHeadModel."""


@dataclass(frozen=True)
class Head:
    kind: str | None
    """The end of the class's name, such as "TokenClassification". None for a class of the user's, which may be any."""
    name: str
    outputs: int | None
    problem_type: str | None
    main_input: str | None

    @classmethod
    def of(cls, source: ModelSource) -> Head:
        model = within_peft(source)
        if isinstance(model, nn.Module):
            config, name = getattr(model, "config", None), type(model).__name__
            stock = isinstance(model, PreTrainedModel) and type(model).__module__.startswith("transformers.")
        else:
            config = load_stored(AutoConfig, model)
            name, stock = (config.architectures or [BARE])[0], True
        kind = match[1] if (match := re.search("For([A-Z].*)", name)) else BARE if stock else None
        if name in GENERATING or (kind == "CausalLM" and hasattr(config, "vocab_size")):
            kind = GENERATING.get(name, kind)
        elif kind not in KINDS and not stock:
            kind = None
        elif kind not in KINDS and not isinstance(model, nn.Module):  # such as ELECTRA's; loading gives it another
            kind = "MaskedLM"
        # Some sentence models still name the class that they were pretrained with.
        is_stored = kind in ("MaskedLM", "CausalLM") and not isinstance(model, nn.Module)
        is_pooled = is_stored and any(part.endswith("Pooling") for part, _ in stored_modules(str(model)))
        if is_pooled or hasattr(model, HEAD) or name == "SentenceTransformer":
            kind = BARE
        reads = (
            "input_ids"
            if hasattr(config, "vocab_size")
            else "pixel_values"
            if hasattr(config, "num_channels")
            else None
        )
        return cls(kind, name, getattr(config, "num_labels", None), getattr(config, "problem_type", None), reads)

    def __str__(self) -> str:
        if self.kind != "SequenceClassification":
            return f"a {self.name}"
        return f"a {self.name} with num_labels={self.outputs} and problem_type={self.problem_type!r}"


ANY = Head(None, "module", None, None, None)

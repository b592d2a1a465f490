"""The direction of a translation, for a model whose tokenizer marks each text with its language, such as NLLB."""

from collections.abc import Iterable, Sequence
from typing import Any

from hf_distill.errors import DistillError, listed

HOW_TO_SET = "Give the source's code and the target's with --languages, or set the tokenizer's src_lang and tgt_lang."


def marks_languages(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "tgt_lang")


def set_languages(sides: Iterable[tuple[Any, Any]], given: Sequence[str] | None = None) -> None:
    """Each model and its tokenizer get the `given` pair, or else the one that any of the tokenizers has."""
    marking = [(model, tokenizer) for model, tokenizer in sides if marks_languages(tokenizer) and _translates(model)]
    if given and not marking:
        raise DistillError("No model here marks a text with its language, as NLLB and mBART do. Drop --languages.")
    own = {(each.src_lang, each.tgt_lang) for _, each in marking if each.tgt_lang}
    for model, tokenizer in marking:
        pairs = [given] if given else sorted(pair for pair in own if _codes(tokenizer) >= set(pair)) or sorted(own)
        if len(pairs) != 1:
            found = f"The tokenizers translate {listed(pairs)}" if pairs else "The model translates many languages"
            raise DistillError(f"{found}, and a student learns one direction. {HOW_TO_SET}")
        for code in pairs[0]:
            _check_code(tokenizer, code)
        tokenizer.src_lang, tokenizer.tgt_lang = pairs[0]
        start, *forced = start_ids(model, tokenizer)
        # The config is part of a teacher's fingerprint, so that its cache is not read for another language.
        model.config.decoder_start_token_id = model.generation_config.decoder_start_token_id = start
        model.generation_config.forced_bos_token_id = next(iter(forced), None)


def start_ids(model: Any, tokenizer: Any = None) -> list[int]:
    """What a decoder is given before it writes."""
    start, forced = model.generation_config.decoder_start_token_id, model.generation_config.forced_bos_token_id
    start = getattr(model.config, "decoder_start_token_id", None) if start is None else start
    if not marks_languages(tokenizer):
        return [each for each in (start, forced) if each is not None]
    if not tokenizer.tgt_lang:
        raise DistillError("The model translates many languages. Save its tokenizer with a src_lang and a tgt_lang.")
    # These models start from the last token of a target: the first mBART's ends in its code, and the others' begin so.
    first, last = tokenizer(text_target="")["input_ids"]
    return [last] if first == tokenizer.eos_token_id else [last, first]


def _translates(model: Any) -> bool:
    """A classifier may have such a tokenizer too."""
    return hasattr(model, "generate") and bool(model.config.is_encoder_decoder)


def _codes(tokenizer: Any) -> set[str]:
    named = {each for each in tokenizer.special_tokens_map.values() if isinstance(each, str)}
    return {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()} - named


def _check_code(tokenizer: Any, code: str) -> None:
    """The tokenizer itself would take any other for its unknown token."""
    if code not in (known := _codes(tokenizer)):
        alike = sorted(each for each in known if each[:2].lower() == code[:2].lower()) or sorted(known)
        raise DistillError(
            f"A {type(tokenizer).__name__} has no language {code!r}. Use a code such as {listed(alike)}."
        )

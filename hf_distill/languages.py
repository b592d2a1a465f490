"""The direction of a translation, for a model whose tokenizer marks each text with its language, such as NLLB."""

from collections.abc import Iterable, Sequence
from typing import Any

from hf_distill.errors import DistillError, listed

type Pair = tuple[str, ...]
HOW_TO_SET = "Give the source's code and the target's with --languages, or set the tokenizer's src_lang and tgt_lang."


def set_languages(sides: Iterable[tuple[Any, Any]], given: Sequence[str] | None = None) -> None:
    """Each model and its tokenizer get the `given` pair, or else the one that any of the tokenizers has."""
    marking = [(model, tokenizer) for model, tokenizer in sides if _marks_languages(model, tokenizer)]
    if given and not marking:
        raise DistillError("No model here marks a text with its language, as NLLB and mBART do. Drop --languages.")
    if given and (isinstance(given, str) or len(given) != 2):
        raise DistillError(f"languages is {given!r}. Give two codes, the source's and then the target's.")
    stored = sorted({(each.src_lang, each.tgt_lang) for _, each in marking if each.tgt_lang})
    if given and not any(_knows(each, given) for _, each in marking):
        raise _unknown(marking[0][1], given)
    for model, tokenizer in marking:
        _direct(model, tokenizer, _pair_for(tokenizer, tuple(given or ()), stored))


def languages_of(model: Any) -> list[str] | None:
    return getattr(getattr(model, "config", None), "translation_languages", None)


def start_ids(model: Any) -> list[int]:
    """What a decoder is given before it writes."""
    start, forced = model.generation_config.decoder_start_token_id, model.generation_config.forced_bos_token_id
    return [model.config.decoder_start_token_id if start is None else start, *([] if forced is None else [forced])]


def _marks_languages(model: Any, tokenizer: Any) -> bool:
    """A classifier may have such a tokenizer too."""
    return hasattr(tokenizer, "tgt_lang") and getattr(model, "can_generate", bool)() and model.config.is_encoder_decoder


def _pair_for(tokenizer: Any, given: Pair, stored: Sequence[Pair]) -> Pair:
    """A student of another family spells its codes in another way, and keeps its own."""
    if given and _knows(tokenizer, given):
        return given
    known = [pair for pair in stored if _knows(tokenizer, pair)]
    if not known and (given or stored):
        raise _unknown(tokenizer, given or stored[0], " Save it with those as its src_lang and tgt_lang.")
    if len(known) != 1:
        found = f"The tokenizers translate {listed(known)}" if known else "The model has codes for many languages"
        raise DistillError(f"{found}, and it is run in one direction. {HOW_TO_SET}")
    return known[0]


def _direct(model: Any, tokenizer: Any, pair: Pair) -> None:
    tokenizer.src_lang, tokenizer.tgt_lang = pair
    code, end = tokenizer.convert_tokens_to_ids(pair[1]), tokenizer.eos_token_id
    if (marks := tokenizer(text_target="")["input_ids"]) not in ([code, end], [end, code]):
        raise DistillError(f"A {type(tokenizer).__name__} marks a text in a way of its own. Use NLLB or mBART.")
    # These models start from a target's last token: the first mBART's ends in its code, and the others' begin with it.
    model.config.decoder_start_token_id = model.generation_config.decoder_start_token_id = marks[-1]
    model.generation_config.forced_bos_token_id = code if marks[0] == code else None
    if hasattr(model.config, "forced_bos_token_id"):  # transformers 4 would save it over the other
        model.config.forced_bos_token_id = None
    # The config is part of a model's fingerprint, so nothing that was made for another direction is reused.
    model.config.translation_languages = list(pair)


def _codes(tokenizer: Any) -> set[str]:
    named = {each for each in tokenizer.special_tokens_map.values() if isinstance(each, str)}
    return {*tokenizer.all_special_tokens, *tokenizer.get_added_vocab()} - named


def _knows(tokenizer: Any, codes: Iterable[str]) -> bool:
    """The tokenizer itself would take any other code for its unknown token."""
    return _codes(tokenizer) >= set(codes)


def _unknown(tokenizer: Any, pair: Sequence[str], advice: str = "") -> DistillError:
    known = sorted(_codes(tokenizer))
    code = next(each for each in pair if each not in known)
    alike = listed([each for each in known if each[:2].lower() == code[:2].lower()] or known)
    return DistillError(f"A {type(tokenizer).__name__} has no language {code!r}. Use codes such as {alike}.{advice}")

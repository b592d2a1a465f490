"""The small pretrained models that suit some texts, for a budget to cut students from."""

from collections.abc import Iterable

from hf_distill.texts import word_spans

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
COMMON_WORDS = frozenset("the of and to that it for you with this my have are not what how from be can".split())  # noqa: SIM905
"""Frequent in English, and rare in its neighbours."""
SHARE_IN_ENGLISH = 0.07


def small_models_for(texts: Iterable[str]) -> list[str]:
    """English without such words, as in a list of keywords, gets the multilingual model, which reads it too."""
    words = [text[start:end].lower() for text in texts for start, end in word_spans(text) if text[start].isalpha()]
    is_english = sum(word in COMMON_WORDS for word in words) > SHARE_IN_ENGLISH * len(words)
    return [ENGLISH if is_english else MULTILINGUAL]

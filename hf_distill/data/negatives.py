"""Hard negatives for queries that come with nothing but their answer: the other passages that BM25 ranks highest."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from hf_distill.texts import word_spans

SATURATION, LENGTH_SHARE = 1.2, 0.75
"""BM25's k1 and b."""


class PassageIndex:
    def __init__(self, passages: Sequence[str]) -> None:
        self.passages = passages
        counts = [Counter(_terms(passage)) for passage in passages]
        lengths = np.array([each.total() for each in counts])
        norms = SATURATION * (1 - LENGTH_SHARE + LENGTH_SHARE * lengths / max(lengths.mean(), 1))
        postings = defaultdict(list)
        for passage, each in enumerate(counts):
            for term, count in each.items():
                postings[term].append((passage, count))
        self.weights = {}
        for term, found in postings.items():
            holders, often = np.array(found).T
            rarity = math.log(1 + (len(passages) - len(found) + 0.5) / (len(found) + 0.5))
            self.weights[term] = holders, rarity * often / (often + norms[holders])

    def nearest(self, query: str, count: int) -> list[str]:
        scores = np.zeros(len(self.passages))
        for term in sorted(self.weights.keys() & _terms(query)):
            holders, weights = self.weights[term]
            scores[holders] += weights
        return [self.passages[index] for index in np.argsort(-scores, kind="stable")[:count].tolist()]


def _terms(text: str) -> list[str]:
    return [text[start:end].casefold() for start, end in word_spans(text)]

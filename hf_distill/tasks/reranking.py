"""Ordering a query's candidates. An input is the query and then those; a gold label has the relevance of each."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from hf_distill.console import say
from hf_distill.data.cells import as_number, has_no_label, unpacked
from hf_distill.data.columns import cells, find_label, first_named, plain
from hf_distill.data.inputs import QUERY_NAMES
from hf_distill.data.negatives import PassageIndex
from hf_distill.data.rows import Rows
from hf_distill.data.table import Row, Table
from hf_distill.errors import DistillError
from hf_distill.heads import Head
from hf_distill.losses.logits import IMPOSSIBLE, NO_LABEL
from hf_distill.losses.registry import Loss
from hf_distill.serving.decoders.base import Array, Decoder
from hf_distill.tasks.base import Batch, Outputs, Task
from hf_distill.tasks.base.groups import Grouped, is_group, members, regrouped
from hf_distill.tasks.base.reading import Number, Reader, present
from hf_distill.tasks.base.training import Example, label_of, weighted_mean

CANDIDATES_TRAINED_TOGETHER = 8
MINED_FOR_TRAINING, MINED_FOR_SCORING = 3, 9
PASSAGES_SEARCHED = 20_000
DEPTH = 10


class Reranking(Grouped, Task):
    name, pipeline_tag, exported_as = "reranking", "text-ranking", "text-classification"
    library = "sentence-transformers"
    model_class, head = AutoModelForSequenceClassification, "SequenceClassification"
    problem_type, fixed_outputs = "regression", ("LABEL_0",)
    soft_losses = ("margin_mse", "listwise", "mse")
    main_metric, metrics = "mrr", ("mrr", "ndcg")
    identity = edited = slice(1)
    edits = ("typos", "case")
    defaults = {"per_device_train_batch_size": 8}  # noqa: RUF012

    def fits(self, head: Head) -> bool:
        return super().fits(head) and head.outputs in (None, 1)

    def example_call(self, location: str, record: Mapping[str, Any]) -> tuple[str, str]:
        code = f'from sentence_transformers import CrossEncoder\n\nCrossEncoder("{location}").rank("query", ["a", "b"])'
        return code, '{"query": "query", "documents": ["a", "b"]}'

    def find_labels(self, tables: Sequence[Table], texts: Sequence[str], named: str | None) -> tuple[str, ...]:
        if plain(texts[1]).startswith("positive") and not named:
            return ()
        names = ("labels", "label", "relevance", "scores", "score")
        return present(find_label(tables, texts, named, names, lambda cell: None not in _numbers(cell)))

    def suits(self, table: Table, labels: Sequence[str]) -> bool:
        """Pairs that each have their own query and a score are regression."""
        if (column := first_named(table.columns, QUERY_NAMES)) is None:
            return False
        queries, scores = cells(table, column), list(map(_numbers, cells(table, labels[0]))) if labels else []
        are_lone = len({*map(str, queries)}) == len(queries) and all(len(each) == 1 for each in scores)
        return not (are_lone and len({each[0] for each in scores}) > 1)

    def reader(self, table: Table, columns: Any, labels: Sequence[str], number: Number) -> Reader:
        def example(row: Row, texts: Any) -> tuple[Any, Any]:
            if not labels and plain(columns.texts[1]).startswith("positive"):
                positives = len(columns.cell(row, columns.texts[1]))
                return texts, tuple(float(index < positives) for index in range(len(texts) - 1))
            if not labels or has_no_label(row.get(labels[0])):
                return texts, None
            if len(relevance := _numbers(row[labels[0]])) != len(texts) - 1 or None in relevance:
                raise DistillError(
                    f"{len(texts) - 1} candidate(s) have the labels {row[labels[0]]!r:.60}. Give each a number."
                )
            return texts, tuple(relevance)

        return example

    def arranged(self, rows: Rows, decoder: Decoder, processor: Any, scored: bool) -> Rows:
        """The rows of one query are joined. If no query then has a rival to its passage, BM25 finds some."""
        rows = rows.rewritten(_by_query(rows), self.identity)
        if not len(rows):
            raise DistillError("No query has a candidate. Name their column with --text_pair_column.")
        grades = {grade for gold in rows.gold() for grade in gold or ()}
        if len(grades) <= 1 and 0 not in grades and all(gold or len(texts) == 2 for texts, gold in rows):
            count = MINED_FOR_SCORING if scored else MINED_FOR_TRAINING
            say(f"{len(rows):,} queries come with their answers alone, so each gets {count} other passages, by BM25.")
            rows = rows.rewritten(_with_negatives(rows, count), self.identity)
        if all(len(texts) == 2 for texts, _ in rows):
            raise DistillError("No query has two candidates to rank. Add some, or score pairs with --task regression.")
        # Relevance counts from a query's worst candidate. Equal ones cannot be ranked well or badly.
        return rows.relabelled(lambda gold: tuple(each - min(gold) for each in gold) if len({*gold}) > 1 else None)

    def encode(self, inputs: list[Any], gold: list[Any], decoder: Decoder, processor: Any) -> dict[str, Any]:
        groups = [group for texts, label in zip(inputs, gold) for group in _small_groups(texts, label)]
        queries, candidates, labels = map(list, zip(*groups))
        pairs = [(query, candidate) for query, each in zip(queries, candidates) for candidate in each]
        encoded = processor(pairs, truncation=True, max_length=decoder.settings["max_length"])
        return {"text": queries, "text_pair": candidates, "labels": labels} | regrouped(encoded, list(map(len, labels)))

    def are_as_hard(self, inputs: Sequence[Any], others: Sequence[Any]) -> bool:
        """Training queries often have fewer candidates, as they do when those are mined."""
        return math.isclose(*(np.mean(list(map(len, each))) for each in (inputs, others)), rel_tol=0.1)

    def suits_example(self, example: Example) -> bool:
        return is_group(example) and not isinstance(label_of(example), float | int)

    def check_example(self, example: Example) -> None:
        if "input_ids" in example and not is_group(example):
            raise DistillError(
                "Reranking takes a query's candidates as one example, as `tokenizer([query] * n, documents)` gives "
                "them. For one pair and one score, use task='regression'."
            )

    def check_labels(self, labels: Tensor, model: Any) -> None:
        if labels.ndim != 2:
            raise DistillError("Reranking takes a list of labels for each query, with each candidate's relevance.")

    def labelled(self, batch: Batch) -> Tensor:
        return (batch["labels"] > 0).any(-1)

    def predictions(self, outputs: Any, batch: Batch) -> list[Tensor]:
        return [super().predictions(outputs, batch)[0][..., 0]]

    def soft_loss(self, loss: Loss, student: Outputs, teacher: Outputs, batch: Batch, **known: Any) -> Tensor:
        (ours,), (theirs,) = self.predictions(student, batch), self.predictions(teacher, batch)
        real = members(batch) >= 0
        if "mask" in loss.parameters:
            return loss(ours, theirs, **known | {"mask": real})
        return loss(ours[..., None], theirs[..., None]).sum(-1) / real.sum(-1)

    def hard_loss(self, student: Outputs, batch: Batch, smoothing: float, class_weights: Tensor | None) -> Tensor:
        """Cross-entropy over the candidates, each of which is the answer in proportion to its relevance."""
        (scores,), real = self.predictions(student, batch), members(batch) >= 0
        relevance = batch["labels"].clamp(min=0)
        shares = relevance / relevance.sum(-1, True).clamp(min=1e-12)
        shares = (1 - smoothing) * shares + smoothing * real / real.sum(-1, True)
        return -(shares * scores.masked_fill(~real, IMPOSSIBLE).log_softmax(-1)).sum(-1)

    def mix(self, outputs: Sequence[Tensor], weights: Sequence[float], temperature: float) -> Tensor:
        return weighted_mean(outputs, weights)

    def decide(self, decoder: Decoder, outputs: Sequence[Any]) -> list[Any]:
        return [tuple(scores.tolist()) for scores in outputs]

    def as_gold(self, answer: Any) -> Any:
        return tuple(float(score == max(answer)) for score in answer)

    def tally(self, answers: Sequence[Any], gold: Sequence[Any], classes: Sequence[str]) -> Array:
        """The reciprocal rank of the most relevant candidate, and NDCG, each over the best ten."""
        tallies = []
        for scores, label in zip(answers, gold):
            relevance = np.clip(label, 0, None)
            ranked = relevance[np.lexsort((relevance, np.negative(scores)))][:DEPTH]  # a tie is no success
            ranks = np.arange(1, len(ranked) + 1)
            gain, best = ((each / np.log2(ranks + 1)).sum() for each in (ranked, np.sort(relevance)[::-1][:DEPTH]))
            tallies.append((((ranked == relevance.max()) / ranks).max(), gain / best))
        return np.array(tallies)

    def scores(self, tallies: Array, weights: Array) -> dict[str, float]:
        return dict(zip(self.metrics, np.average(tallies, 0, weights).tolist()))

    def errors(self, tallies: Array) -> Array:
        return 1 - tallies[:, 0]

    def right_and_wrong(self, tallies: Array) -> tuple[Array, Array] | None:
        return np.ones(2), np.array([1 / 2, 1 / np.log2(3)])

    def quoted(self, value: Any) -> Any:
        return value[0]

    def show(self, label: Any, value: Any, decoder: Decoder) -> str:
        return value[1 + int(np.argmax(label))]


def _numbers(cell: Any) -> list[Any]:
    values = unpacked(cell)
    return list(map(as_number, values if isinstance(values, list) else [values]))


def _by_query(rows: Rows) -> Iterator[tuple[Any, Any]]:
    order = np.argsort(rows.keys, kind="stable")
    for _, group in groupby(zip(rows.keys[order], rows[order]), lambda row: row[0]):
        relevance: dict[str, float | None] = {}
        for _, (texts, gold) in group:
            relevance |= zip(texts[1:], gold or [None] * len(texts))
        if relevance:
            is_judged = any(each is not None for each in relevance.values())
            yield (texts[0], *relevance), tuple(each or 0.0 for each in relevance.values()) if is_judged else None


def _with_negatives(rows: Rows, count: int) -> Iterator[tuple[Any, Any]]:
    for chunk in rows.chunks(PASSAGES_SEARCHED):
        index = PassageIndex(list(dict.fromkeys(passage for texts in chunk.inputs() for passage in texts[1:])))
        for texts, _ in chunk:
            others = [each for each in index.nearest(texts[0], count + len(texts)) if each not in texts[1:]][:count]
            yield (*texts, *others), (1.0,) * (len(texts) - 1) + (0.0,) * len(others)


def _small_groups(texts: Any, gold: Any) -> Iterator[tuple[str, list[str], list[float]]]:
    """A long list as several that fit in memory, each with the best candidate in it."""
    relevance = gold or (float(NO_LABEL),) * (len(texts) - 1)
    best, *others = sorted(range(len(relevance)), key=lambda index: -relevance[index])
    count = -(-len(others) // (CANDIDATES_TRAINED_TOGETHER - 1)) or 1
    for chosen in ([best, *others[start::count]] for start in range(count)):
        yield texts[0], [texts[1 + index] for index in chosen], [relevance[index] for index in chosen]

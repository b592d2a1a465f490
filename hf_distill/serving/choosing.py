"""Choosing among a budget's candidates on the machine that will serve them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hf_distill.errors import DistillError
from hf_distill.serving.bench import SECONDS_FOR_EACH_ROW
from hf_distill.serving.manifest import CANDIDATES_FOLDER, read_manifest
from hf_distill.serving.predictor import Predictor
from hf_distill.serving.timing import graph_megabytes, time_calls


@dataclass(frozen=True)
class Timed:
    folder: Path
    score: float | None
    """On the run's validation rows. None for a model that no budget tried."""
    p95_ms: float
    size_mb: float


def time_candidates(
    place: Path, read: Callable[[str], Sequence[Any] | None], threads: int | None, calls: int, provider: str
) -> list[Timed]:
    """The best first. `place` is a run's folder, its candidates' folder, or one exported model."""
    if (student := read_manifest(place / "student")) and "candidate" not in student:
        raise DistillError(f"No budget chose the student of {place}. To time that one alone, give {place / 'student'}.")
    found = sorted([*place.glob("[!.]*/"), *place.glob(f"{CANDIDATES_FOLDER}/[!.]*/")])
    scores = {each: record["score"] for each in found if (record := read_manifest(each).get("candidate"))}
    scores = {each: score for each, score in scores.items() if each.parent != place} or scores  # not the winner's copy
    if not scores and "serving" not in read_manifest(place):
        raise DistillError(f"{place} holds no candidates. Give the folder of a run that a budget chose the student of.")
    timed = []
    for folder in sorted(scores, key=lambda each: -scores[each]) or [place]:
        predictor = Predictor.from_pretrained(folder, threads=threads, provider=provider)
        inputs = read(predictor.decoder.reads) or predictor.decoder.samples()
        timing = time_calls(predictor, inputs, 1, calls, SECONDS_FOR_EACH_ROW)
        timed.append(Timed(folder, scores.get(folder), timing.p95_ms, graph_megabytes(predictor.path)))
    return timed

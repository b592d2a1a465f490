"""Running a language model's graph: token by token with its key-value cache, or over a whole text."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hf_distill.serving.decoders.base import Array, best_first, softmax
from hf_distill.serving.sequences import UNSCORED, Sampling

PAST, PRESENT = "past.", "present."
KEPT = "kept_positions"
"""The graph returns logits for these positions of its new tokens alone."""
DECODER_IDS = "decoder_input_ids"
NO_TOKEN = -1


class Graph:
    """One batch on its way through the graph. Each step takes the tokens that follow those before."""

    def __init__(self, session: Any, feed: Mapping[str, Any]) -> None:
        shapes = {each.name: each.shape for each in session.get_inputs()}
        self.session, self.has_encoder = session, DECODER_IDS in shapes
        self.state = {name: feed[name] for name in ("input_ids", "attention_mask")} | {
            name: np.zeros((len(feed["input_ids"]), shape[1], 0, shape[3]), np.float32)
            for name, shape in shapes.items()
            if name.startswith(PAST)
        }
        self.past = [name for name in shapes if name.startswith(PAST)]
        self.outputs = ["logits", *(name.replace(PAST, PRESENT) for name in self.past)]

    def step(self, ids: Array, kept: Array | None = None) -> Array:
        """The logits at the `kept` positions, or else at the last."""
        state = self.state
        if state[self.past[0]].shape[2] and not self.has_encoder:
            state["attention_mask"] = np.hstack([state["attention_mask"], np.ones_like(ids)])
        state[DECODER_IDS if self.has_encoder else "input_ids"] = ids
        kept = np.array([ids.shape[1] - 1], np.int64) if kept is None else kept
        logits, *present = self.session.run(self.outputs, state | {KEPT: kept})
        state |= zip(self.past, present)
        return logits

    def keep_rows(self, rows: Array) -> None:
        self.state = {name: value[rows] for name, value in self.state.items()}


def generate(session: Any, feed: Mapping[str, Any], settings: Mapping[str, Any]) -> Array:
    """Each row's new tokens, with the one that stopped it, padded with `NO_TOKEN`."""
    graph, sampling, rows = Graph(session, feed), feed["sampling"], np.arange(len(feed["input_ids"]))
    ids = np.tile(settings["start_ids"], (len(rows), 1)) if graph.has_encoder else feed["input_ids"]
    used = np.full(len(rows), ids.shape[1]) if graph.has_encoder else feed["attention_mask"].sum(1)
    room = np.minimum(settings["context"] - used, sampling.max_new_tokens)
    stops = [] if sampling.never_stops else settings["stop_ids"]
    seeds = (None if sampling.seed is None else [sampling.seed, number] for number in feed["numbers"])
    generators = list(map(np.random.default_rng, seeds)) if sampling.temperature else []
    written = np.full((len(rows), room.max()), NO_TOKEN)
    for place in range(written.shape[1]):
        logits = graph.step(ids)[:, 0]
        drawn = [_drawn(each, sampling, generators[row]) for row, each in zip(rows, logits)] if generators else None
        written[rows, place] = tokens = logits.argmax(-1) if drawn is None else np.array(drawn)
        going = np.array([token not in stops for token in tokens.tolist()]) & (place + 1 < room[rows])
        if not going.any():
            break
        if not going.all():
            graph.keep_rows(going)
        rows, ids = rows[going], tokens[going, None]
    return written


def _drawn(logits: Array, sampling: Sampling, random: np.random.Generator) -> int:
    is_narrowed = sampling.top_k is not None or sampling.top_p < 1
    tokens = best_first(logits, sampling.top_k) if is_narrowed else np.arange(len(logits))
    sums = softmax(logits[tokens].astype(float) / sampling.temperature).cumsum()
    sums = sums[: np.searchsorted(sums, sampling.top_p) + 1]
    return int(tokens[np.searchsorted(sums, random.random() * sums[-1])])


def score(session: Any, feed: Mapping[str, Any], settings: Mapping[str, Any]) -> tuple[Array, Array]:
    """At each scored token, the likeliest one and the loss of the true one."""
    graph, labels = Graph(session, feed), feed["labels"]
    if graph.has_encoder:
        ids = np.hstack([np.full_like(labels[:, :1], settings["start_ids"][0]), labels[:, :-1].clip(0)])
    else:
        ids, labels = feed["input_ids"], labels[:, 1:]
    kept = np.flatnonzero((labels != UNSCORED).any(0))
    logits, labels = graph.step(ids, kept), labels[:, kept]
    guesses = logits.argmax(-1)
    logits -= np.take_along_axis(logits, guesses[..., None], -1)
    of_label = np.take_along_axis(logits, labels.clip(0)[..., None], -1)[..., 0]
    return np.where(labels == UNSCORED, NO_TOKEN, guesses), np.log(np.exp(logits, out=logits).sum(-1)) - of_label

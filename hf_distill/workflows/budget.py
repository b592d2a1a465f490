"""Budget mode: the fastest student within `max_drop`, or without that the best within the other limits."""

import math
import shutil
import statistics
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from hf_distill.atomic import replacing
from hf_distill.console import say
from hf_distill.deploy.export import export_onnx
from hf_distill.deploy.validation import Examples
from hf_distill.errors import listed
from hf_distill.models import fingerprint
from hf_distill.ngrams import NGRAMS
from hf_distill.report.selection import luck_margin
from hf_distill.report.verdict import check_limits
from hf_distill.serving.manifest import read_manifest, write_manifest
from hf_distill.training.audition import FINISHED, HOPELESS, OUT_OF_TIME, Audition, curve, projected
from hf_distill.workflows import stages
from hf_distill.workflows.candidates import Candidate, all_candidates, fast_enough, served_costs
from hf_distill.workflows.loading import Loaded
from hf_distill.workflows.preparation import Job
from hf_distill.workflows.rationing import Ration, extended
from hf_distill.workflows.run import Run

EVALUATIONS = 4
GAIN_OF_SIZE = 0.5
"""Four times the layers halve the points lost. On the validation rows of SST-2 and THUCNews they did more."""
SHOWN = ("outcome", "score", "drop", "margin", "p95_ms", "size_mb", "minutes")
type Trial = dict[str, Any]


class Budget:
    def __init__(self, run: Run, job: Job) -> None:
        self.run, self.job, self.limits = run, job, run.settings.limits
        self.metric, self.wants_speed = job.task.main_metric, "max_drop" in self.limits
        self.every = all_candidates(run, job)
        self.trials: dict[str, Trial] = {}

    def contents(self) -> dict[str, Any]:
        """What a resumed search must find unchanged."""
        sources = {id(each.source): each.source.model for each in self.every if each.source}
        return {"budget": self.limits, "set of small models": list(map(fingerprint, sources.values()))}

    def plan(self) -> None:
        """Refuses a latency that no candidate can meet, before even the teacher is trained."""
        run, every, stage = self.run, self.every, self.run.stage(self.run.folder.candidates)
        # A resumed run keeps its list, since timing them again might give another.
        names = run.done.get(stage) or [each.name for each in fast_enough(run, self.job, every)]
        fitting = [each for each in every if each.name in names]
        self.left_out = len(every) - len(fitting)
        # Cheap ones first if any that is good enough will do, and otherwise large ones, which are likely the best.
        order = fitting if self.wants_speed else sorted(fitting, key=lambda each: (each.name != NGRAMS, -each.cost))
        self.candidates = {each.name: each for each in order}
        self.small = [each for each in fitting if each.source and each.weights and self.wants_speed]
        """Those that are cut from a small model, which are the most accurate for their time."""

    def choose(self) -> Loaded:
        """Leaves the winner in the run's folder, and returns it as it was before its training."""
        run = self.run
        if "student" not in run.done:
            run.folder.candidates.mkdir(exist_ok=True)
            run.finish_stage(run.stage(run.folder.candidates), list(self.candidates))
            self._search()
            winner = min(self.trials, key=lambda name: self._rank(self.trials[name]))
            with replacing(run.folder.student, writes=True) as partial:
                shutil.copytree(run.folder.candidates / winner, partial)
            outcome = {key: self.trials[winner][key] for key in ("steps", "history", "rows")}
            stages.finish_student(run, self.job, outcome | {"search": self._summary(winner)}, ("task", "seed"))
        for name in () if run.done["student"]["search"]["out_of_time"] else self.candidates:
            stages.drop_checkpoints(run, run.folder.candidates / name)
        return self.candidates[run.done["student"]["search"]["winner"]].start(run, self.job)[0]

    def _search(self) -> None:
        job, run = self.job, self.run
        self.ration = self._ration()
        recorded = {name: run.done.get(run.stage(run.folder.candidates / name)) for name in self.candidates}
        self.trials = {name: trial for name, trial in recorded.items() if trial}
        self.deadline = time.monotonic() + 60 * (run.settings.max_minutes - self._minutes())
        self.yardstick = stages.yardstick(job, run.args)
        splits = replace(job.splits, validation=self.yardstick.rows)
        variants = job.variants if self.ration.rows > job.first_variant else 0  # the epochs allow for them
        self.judged = replace(job, splits=splits, lessons=self.ration.of(job), variants=variants)
        self.passed_over: list[str] = []
        for name, candidate in self.candidates.items():
            if self.trials.get(name, {"outcome": OUT_OF_TIME})["outcome"] != OUT_OF_TIME or self._is_over():
                continue
            if self._crowds_out(candidate, likeliest := self._likeliest()):
                self.passed_over.append(name)
                continue
            is_last = name == [*self.candidates][-1]
            target = -math.inf if self.passed_over and candidate is likeliest else self._target()
            self._try(candidate, target, gives_way=not (self.wants_speed or is_last))
        # Dropping them was a bet that another would do, so without one the most hopeful gets its whole training.
        hopes = {
            name: projected(each["curve"], self._curves()) or 0
            for name, each in self.trials.items()
            if each["outcome"] == HOPELESS
        }
        if hopes and not self._is_over() and max(hopes.values()) > self._best_score():
            self._try(self.candidates[max(hopes, key=hopes.__getitem__)], -math.inf, gives_way=False)

    def _ration(self) -> Ration:
        run, stage = self.run, self.run.stage(self.run.folder.work)
        before = Ration(**run.done.get(stage, {}))
        ration = extended(before, run, self.job, next(iter(self.candidates.values())))
        if ration.rows != (before.rows or len(self.job.lessons)):  # any earlier trials learnt from other rows
            folders = [run.folder.candidates / name for name in self.candidates]
            for folder in folders:
                stages.drop_checkpoints(run, folder)
            run.reopen(*map(run.stage, folders))
        run.finish_stage(stage, asdict(ration))
        return ration

    def _likeliest(self) -> Candidate | None:
        """The one whose training the search keeps time for: the smallest that should do, or else the largest."""
        finished = [each for each in self.small if self.trials.get(each.name, {}).get("outcome") == FINISHED]
        larger = self.small[self.small.index(finished[-1]) + 1 :] if finished else []
        enough = (each for each in larger if each.name not in self.trials and self._should_do(each, finished[-1]))
        return next(enough, self.small[-1] if self.small else None)

    def _should_do(self, candidate: Candidate, smaller: Candidate) -> bool:
        trial = self.trials[smaller.name]
        drop = trial["drop"] * (smaller.weights / candidate.weights) ** GAIN_OF_SIZE
        return bool(drop + self._margin(trial) <= self.limits["max_drop"])

    def _crowds_out(self, candidate: Candidate, likeliest: Candidate | None) -> bool:
        """Whether even a first look at it would leave too little time for a training that otherwise fits."""
        timed = [(self.candidates[name].weights, trial) for name, trial in self.trials.items() if trial["steps"]]
        if not (timed and likeliest and candidate.cost < likeliest.cost):
            return False
        pace = statistics.median(60 * each["minutes"] * each["planned"] / each["steps"] / size for size, each in timed)
        spare = self.deadline - time.monotonic() - pace * likeliest.weights
        return bool(self.passed_over) or 0 <= spare < pace * candidate.weights / EVALUATIONS

    def _try(self, candidate: Candidate, target: float, gives_way: bool) -> None:
        run, job, began = self.run, self.judged, time.monotonic()
        folder = run.folder.candidates / candidate.name
        student, chosen = candidate.start(run, job)
        args = run.arguments(chosen | ({} if "save_steps" in run.training else {"eval_steps": 1 / EVALUATIONS}), folder)
        audition = Audition(self.metric, target, self._curves(), self.deadline, gives_way)
        say(f"Trying {candidate.description}.")
        trial = stages.train_student(run, job, student, args, folder, candidate.name, audition)
        trial |= {
            "outcome": audition.outcome,
            "curve": curve(trial["history"], self.metric),
            **self._as_served(folder),
        }
        earlier = self.trials.get(candidate.name, {"minutes": 0})["minutes"]
        self.trials[candidate.name] = trial | {"minutes": earlier + (time.monotonic() - began) / 60}
        run.finish_stage(run.stage(folder), self.trials[candidate.name])
        if audition.outcome == FINISHED:
            stages.drop_checkpoints(run, folder)
        change = f"{0 - trial['drop']:+.2f} points against the teacher"
        say(f"{candidate.name}: {change}, {trial['p95_ms']:.2f} ms at p95 ({audition.outcome}).")

    def _as_served(self, folder: Path) -> Trial:
        export_onnx(folder, validation_texts=Examples.sampled(self.job.splits.validation))
        figures = self.yardstick.measure(folder)
        write_manifest(
            folder, read_manifest(folder) | {"candidate": {"metric": self.metric, "score": figures["score"]}}
        )
        return figures | served_costs(self.job, folder)

    def _minutes(self) -> float:
        return self.ration.minutes + sum(trial["minutes"] for trial in self.trials.values())

    def _curves(self) -> list[list[float]]:
        return [trial["curve"] for trial in self.trials.values() if trial["outcome"] == FINISHED]

    def _best_score(self) -> float:
        return max((each["score"] for each in self.trials.values() if not self._rank(each)[0]), default=-math.inf)

    def _target(self) -> float:
        return self.yardstick.score - self.limits["max_drop"] / 100 if self.wants_speed else self._best_score()

    def _is_over(self) -> bool:
        is_met = self.wants_speed and any(not any(self._rank(trial)[:2]) for trial in self.trials.values())
        return bool(self.trials) and (is_met or time.monotonic() > self.deadline)

    def _margin(self, trial: Trial) -> float:
        """Even the first is the best of several: of its checkpoints, or of its penalties."""
        return luck_margin(trial["standard_error"], max(2, len(self.trials)))

    def _rank(self, trial: Trial) -> tuple[float, float, float]:
        """How far it is past the limits of the machine, then past that of accuracy, and then what is optimised."""
        gates = check_limits(self.limits, trial["drop"] + self._margin(trial), trial, self.metric)
        missed = {gate["name"]: gate["value"] - gate["limit"] for gate in gates if not gate["passed"]}
        too_costly = sum(excess / self.limits[name] for name, excess in missed.items() if name != "max_drop")
        return too_costly, missed.get("max_drop", 0), trial["p95_ms"] if self.wants_speed else -trial["score"]

    def _summary(self, winner: str) -> dict[str, Any]:
        is_met, description = not any(self._rank(self.trials[winner])[:2]), self.candidates[winner].description
        count = f"Of {len(self.trials)} candidate(s) tried in {self._minutes():.1f} minutes"
        notes = [
            f"{count}, the budget chose {description}."
            if is_met
            else f"{count}, none met the budget with its margin on the validation rows. The closest is {description}, "
            "and the test rows have the last word on it."
        ]
        if is_rationed := self.ration.rows < len(self.job.lessons):
            notes.append(
                f"Within --max_minutes the teacher had time for {self.ration.rows:,} of the "
                f"{len(self.job.lessons):,} texts, and the students learnt from those. Twice the minutes add more, "
                "and start the candidates afresh."
            )
        is_short = is_rationed or bool(self.passed_over) or time.monotonic() > self.deadline
        out_of_time = is_short and not (is_met and self.wants_speed)
        out_of_time |= not self.wants_speed and any(each["outcome"] == OUT_OF_TIME for each in self.trials.values())
        if (chosen := self.trials[winner])["outcome"] != FINISHED:
            notes.append(
                f"Its training ended after {chosen['steps']:,} of {chosen['planned']:,} steps: {chosen['outcome']}."
            )
        if untried := [name for name in self.passed_over if name not in self.trials]:
            notes.append(f"To leave time for a likelier one, it passed over the faster {listed(untried)}.")
        if out_of_time:
            notes.append("The search ran out of time. The same command with a higher --max_minutes goes on with it.")
        if winner == NGRAMS:
            notes.append("That student is no transformer. If you need a transformers model, use --transformers_only.")
        if self.job.splits.validation_is_automatic and self.job.teacher_may_know_the_data():
            notes.append(
                "The validation rows were split from the training data, which the teacher may know, so a faster "
                "student may do. To settle it, give a validation file of rows that the teacher has never seen."
            )
        rows = [
            {"name": name} | {key: (trial | {"margin": self._margin(trial)})[key] for key in SHOWN}
            for name, trial in self.trials.items()
        ]
        return {
            "winner": winner,
            "measure": self.metric if self.job.splits.validation.labelled.any() else "agreement",
            "rows": len(self.yardstick.rows),
            "teacher": self.yardstick.score,
            "candidates": rows,
            "out_of_time": out_of_time,
            "notes": notes,
            "advice": self._advice(out_of_time),
        }

    def _advice(self, out_of_time: bool) -> str:
        settings, helps = self.run.settings, []
        if self.wants_speed:
            helps.append("more texts in --unlabeled_data")
            helps += ["a higher --max_minutes"] if out_of_time else []
            helps += ["a higher --max_latency_ms, which ruled out larger students"] if self.left_out else []
            helps += ["a higher --max_size_mb"] if settings.max_size_mb else []
            helps.append("more validation rows to choose by")
        if settings.max_latency_ms:
            helps.append("a lower --max_length")
        return f"What would help: {'; '.join(helps or ['a smaller model in --small_models'])}."

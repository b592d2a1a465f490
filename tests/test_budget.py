import json
import math
import shutil
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from transformers import AutoModelForSequenceClassification

from hf_distill import DistillationTrainer, DistillError, GateError, Predictor, distill, export_onnx
from hf_distill.cli import main
from hf_distill.judging import Judge
from hf_distill.models import can_download, fingerprint
from hf_distill.report.selection import luck_margin
from hf_distill.serving.manifest import INT8_FILE
from hf_distill.students.checkpoints import ENGLISH
from hf_distill.tasks import TASKS
from hf_distill.teachers.live import LiveTeacher
from hf_distill.teachers.placing import placed
from hf_distill.training.audition import FINISHED, HOPELESS, OUT_OF_TIME, Audition, curve, projected
from hf_distill.workflows import budget, candidates, rationing, stages
from hf_distill.workflows.preparation import prepared
from tests import every_task, tiny

ROWS = tiny.reviews(330, seed=11)
SPLITS = {"train": ROWS[:200], "validation": ROWS[200:270], "test": ROWS[270:]}


@pytest.fixture
def job(trained_teacher, monkeypatch):
    monkeypatch.setattr(candidates, "DEPTHS", (2, 3))
    monkeypatch.setattr(candidates, "NARROWED", ((2, 1 / 2),))
    for name, rows in SPLITS.items():
        tiny.write_csv(f"data/{name}.csv", rows)
    return {"teacher": trained_teacher, "data": "data", "output_dir": "run", "threads": 1, "num_train_epochs": 2}


def report():
    return json.loads(Path("run/report.json").read_text())


def tried():
    return {each["name"]: each["outcome"] for each in report()["search"]["candidates"]}


def test_ngrams_come_first_and_the_run_says_that_they_won(job, hub, capsys):
    result = distill(**job, max_drop=15, push_to_hub=True, hub_model_id="me/bag")

    assert tried() == {"ngrams": "finished"}
    for text in (capsys.readouterr().out, Path("run/student/README.md").read_text()):
        assert "is no transformer" in text
        assert f"{ENGLISH} could not be downloaded" in text
    assert list(result.metrics) == ["teacher", "rival", "student", "int8"]
    assert Predictor.from_pretrained("me/bag")(["it was great"])[0]["label"] == "good"
    assert "The candidates" in Path("run/report.html").read_text()


def test_where_one_split_has_labels_half_of_it_chooses_by_accuracy(job):
    Path("data/validation.csv").unlink()
    tiny.write_csv("data/train.csv", [(text,) for text, _ in SPLITS["train"]], ["text"])

    distill(**job, max_drop=30, max_latency_ms=1000, small_models=["none"])

    assert report()["search"]["measure"] == "accuracy"
    assert report()["search"]["rows"] + report()["test_rows"] == len(SPLITS["test"])

    def reported(rows):
        flags = ["--data", str(tiny.write_csv("again.csv", rows)), "--output_dir", "again", "--overwrite"]
        main(["report", "--teacher", str(job["teacher"]), "--student", "run/student", *flags])
        return json.loads(Path("again/report.json").read_text())

    again = reported(SPLITS["test"][::-1])
    assert again["test_rows"] == report()["test_rows"]
    assert again["models"][-1]["metrics"]["accuracy"] == report()["models"][-1]["metrics"]["accuracy"]
    assert any("only the other half is scored" in note for note in again["notes"])
    assert reported(SPLITS["validation"])["test_rows"] == len(SPLITS["validation"])


def test_a_missed_budget_keeps_the_closest_and_shares_the_teacher_and_spares_the_test_rows(job, monkeypatch, capsys):
    taught, scored = [], []
    live, outputs = LiveTeacher.__call__, Judge.outputs
    monkeypatch.setattr(
        LiveTeacher,
        "__call__",
        lambda self, batch, names: taught.append(len(batch["input_ids"])) or live(self, batch, names),
    )

    def judged(self, inputs, *rest):
        if not Path("run/student").exists():
            scored.extend(inputs)
        return outputs(self, inputs, *rest)

    monkeypatch.setattr(Judge, "outputs", judged)

    with pytest.raises(GateError, match=r"--max_drop -50 is missed.* too many\. What would help: more texts"):
        distill(**job, max_drop=-50, small_models=["none"])

    search = report()["search"]
    assert list(tried()) == ["ngrams", "teacher-2x8", "teacher-2x16", "teacher-3x16"]
    assert HOPELESS in tried().values()
    losses = {each["name"]: each["drop"] + each["margin"] for each in search["candidates"]}
    assert losses[search["winner"]] == min(losses.values()) < max(losses.values())
    assert sum(taught) == len(SPLITS["train"])
    assert set(scored) == {text for text, _ in SPLITS["validation"]}
    assert sorted(path.name for path in Path("run/candidates").iterdir()) == sorted(tried())

    capsys.readouterr()
    main(["bench", "run", "--max_latency_ms", "1000", "--calls", "5"])
    named = Path(capsys.readouterr().out.split()[-1]).name
    scores = {each["name"]: each["score"] for each in search["candidates"]}
    assert scores[named] == max(scores.values())
    with pytest.raises(SystemExit) as stop:
        main(["bench", "run/candidates", "--max_latency_ms", "0.0001", "--calls", "5"])
    assert stop.value.code == 3
    assert all(f"<title>{name}" in Path("run/report.html").read_text() for name in tried())

    distill(**job, student="ngrams", overwrite=True)
    with pytest.raises(SystemExit, match="No budget chose the student"):
        main(["bench", "run", "--max_latency_ms", "1000"])


def test_a_small_model_is_cut_and_named_and_a_killed_search_goes_on(job, hub, monkeypatch):
    hub.host(ENGLISH, tiny.save(tiny.model(layers=2, width=8, spread=0.05).base_model, "small"))
    monkeypatch.setattr(candidates, "NARROWED", ())
    monkeypatch.setattr(candidates, "DEPTHS", (2,))
    trainings, train = [], stages.train_student

    def killed_once(run, job, student, args, target, *rest):
        trainings.append(target.name)
        if len(trainings) == 2:
            raise KeyboardInterrupt
        return train(run, job, student, args, target, *rest)

    monkeypatch.setattr(stages, "train_student", killed_once)
    given = job | {"max_size_mb": 5, "transformers_only": True}
    try:
        with pytest.raises(KeyboardInterrupt):
            distill(**given)
        result = distill(**given)
    finally:
        from huggingface_hub.constants import HF_HUB_CACHE

        del hub.repositories[ENGLISH]  # or a later budget would download it again, for yet later ones to find
        shutil.rmtree(Path(HF_HUB_CACHE, f"models--{ENGLISH.replace('/', '--')}"))

    assert trainings == ["teacher-2x16", "all-MiniLM-L6-v2-2x8", "all-MiniLM-L6-v2-2x8"]
    search = report()["search"]
    assert search["winner"] == max(search["candidates"], key=lambda each: each["score"])["name"]
    assert "baseline" in result.metrics
    assert AutoModelForSequenceClassification.from_pretrained("run/student").config.model_type == "bert"
    assert (
        json.loads(Path("run/candidates", trainings[1], "distillation.json").read_text())["student"]["name"] == ENGLISH
    )


@pytest.mark.parametrize(
    ("largest", "options", "trimmed", "frozen"),
    [
        (1000, {}, False, True),
        (10, {}, True, False),
        (10, {"freeze_embeddings": True}, True, True),
        (10, {"trim_vocabulary": False}, False, True),
    ],
)
def test_a_huge_vocabulary_is_trimmed_and_then_trained(job, monkeypatch, largest, options, trimmed, frozen):
    monkeypatch.setattr(candidates, "LARGEST_VOCABULARY_KEPT", largest)
    small = tiny.save(tiny.model(layers=2, width=8, spread=0.05).base_model, "small")
    with prepared(job | {"max_drop": 1, "small_models": [small]} | options) as (run, ready):
        found = {each.name: each for each in candidates.all_candidates(run, ready)}
        student, chosen = found["small-2x8"].start(run, ready)
        assert found["teacher-2x8"].start(run, ready)[1]["learning_rate"] == 1e-3
    assert (found["small-2x8"].shape.trimmed, found["teacher-2x16"].shape.trimmed) == (trimmed, False)
    assert student.model.get_input_embeddings().weight.requires_grad != frozen
    assert chosen["learning_rate"] == pytest.approx(3e-4)


def test_a_run_shares_the_cache_of_the_run_that_fine_tuned_its_teacher(job):
    base = tiny.save(tiny.model(spread=0.05).base_model, "base")
    given = job | {"student_layers": 1, "class_names": tiny.CLASSES[::-1], "teacher_epochs": 1}
    with prepared(given | {"teacher": base}) as (run, first):
        run.recall(first.contents())
        stages.fine_tune_teacher(run, first)
    with prepared(given | {"teacher": "run/teacher", "output_dir": "later"}) as (_, later):
        assert fingerprint(later.teacher.model) == fingerprint(first.teacher.model)


@pytest.mark.parametrize(
    ("minutes", "expected"), [(38, [1, 6]), (42, [1, 2, 6]), (30, [1, 2, 3, 4, 6]), (60, [1, 2, 3, 4, 6])]
)
def test_a_search_keeps_the_time_to_train_its_likeliest_candidate(job, monkeypatch, minutes, expected):
    """A layer takes 5.4 minutes in full, so six take 32.4. All but the first are dropped after a quarter of that."""
    clock, targets = [0.0], {}

    def tried_out(self, candidate, target, gives_way):
        steps = 1 if targets else 4
        clock[0] += (spent := 5.4 * candidate.shape.layers * steps / 4) * 60
        targets[candidate.shape.layers] = target
        figures = {"score": 0, "drop": 50, "standard_error": 1, "p95_ms": 1, "size_mb": 1, "curve": []}
        self.trials[candidate.name] = figures | {"outcome": HOPELESS, "steps": steps, "planned": 4, "minutes": spent}

    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(budget.Budget, "_try", tried_out)
    monkeypatch.setattr(candidates, "DEPTHS", (1, 2, 3, 4, 6))
    small = tiny.save(tiny.model(layers=6, width=8, spread=0.05).base_model, "small")
    with prepared(job | {"max_drop": 1, "max_minutes": minutes, "small_models": [small]}) as (run, ready):
        search = budget.Budget(run, ready)
        search.every = [each for each in search.every if each.name.startswith("small")]
        search.plan()
        search._search()
    assert list(targets) == expected
    assert (targets[6] == -math.inf) == (len(expected) < 5)


def test_the_likeliest_candidate_is_the_smallest_that_a_finished_one_promises_enough_of(job, monkeypatch):
    """One layer's drop shrinks by 1.41, 1.73 and 2 for two, three and four layers. The margin is 0.42."""
    monkeypatch.setattr(candidates, "DEPTHS", (1, 2, 3, 4, 6))
    small = tiny.save(tiny.model(layers=6, width=8, spread=0.05).base_model, "small")
    with prepared(job | {"max_drop": 1.42, "small_models": [small]}) as (run, ready):
        search = budget.Budget(run, ready)
        search.plan()
    for drop, layers in ((1.3, 2), (1.6, 3), (1.9, 4), (8, 6)):
        search.trials = {"small-1x8": {"outcome": FINISHED, "drop": drop, "standard_error": 1}}
        assert search._likeliest().shape.layers == layers


@pytest.mark.parametrize("drops", [[0.5], [0.7, 0.5], [0.7, 0.7, 0.5, 0.2]])
def test_a_candidate_within_the_limit_but_not_its_margin_does_not_end_the_search(job, monkeypatch, drops):
    """With a standard error of 1, the margin is 0.42 for up to two candidates, 0.61 for three and 0.74 for four."""

    def tried_out(self, candidate, target, gives_way):
        figures = {"score": 0, "drop": drops[len(self.trials)], "standard_error": 1, "p95_ms": 1, "size_mb": 1}
        self.trials[candidate.name] = figures | {"outcome": FINISHED, "steps": 0, "minutes": 0, "curve": []}

    monkeypatch.setattr(budget.Budget, "_try", tried_out)
    with prepared(job | {"max_drop": 1, "small_models": ["none"]}) as (run, ready):
        search = budget.Budget(run, ready)
        search.plan()
        search._search()
    assert len(search.trials) == len(drops)


def test_candidates_are_judged_by_their_int8_files(job):
    folder = export_onnx(job["teacher"], "exported")
    with prepared(job | {"max_drop": 1, "small_models": ["none"]}) as (run, ready):
        yardstick = stages.yardstick(ready, run.args)
        assert yardstick.measure(folder)["drop"] < 10
        shutil.copy(export_onnx(tiny.save(tiny.model(), "untrained")) / INT8_FILE, folder / INT8_FILE)
        assert yardstick.measure(folder)["drop"] > 30


def test_a_latency_leaves_out_the_slower_candidates(job, monkeypatch):
    latencies = {"ngrams": 1, "teacher-2x8": 2, "teacher-2x16": 3, "teacher-3x16": 4}
    monkeypatch.setattr(candidates, "export_onnx", lambda *_, **__: None)
    monkeypatch.setattr(candidates, "served_costs", lambda _, folder: {"p95_ms": latencies[folder.name]})
    with prepared(job | {"max_latency_ms": 2.5, "small_models": ["none"]}) as (run, ready):
        kept = candidates.fast_enough(run, ready, candidates.all_candidates(run, ready))
    assert [each.name for each in kept] == ["ngrams", "teacher-2x8"]


def test_a_budget_for_lora_has_no_ngrams(job):
    pytest.importorskip("peft")
    with prepared(job | {"max_drop": 1, "small_models": ["none"], "lora_rank": 2}) as (run, ready):
        assert [each.name for each in candidates.all_candidates(run, ready)][:1] == ["teacher-2x8"]


def test_a_candidate_with_adapters_is_timed_as_it_will_be_served(job, monkeypatch):
    pytest.importorskip("peft")
    timed = []
    monkeypatch.setattr(candidates, "served_costs", lambda _, folder: timed.append(folder) or {"p95_ms": 0})
    with prepared(job | {"max_latency_ms": 1, "small_models": ["none"], "lora_rank": 2}) as (run, ready):
        candidates.fast_enough(run, ready, candidates.all_candidates(run, ready)[:1])
        config = json.loads((timed[0] / "config.json").read_text())
    assert (config["num_hidden_layers"], config["hidden_size"]) == (2, 8)


@pytest.mark.parametrize("task", ["token-classification", "regression", "causal-lm"])
def test_a_budget_goes_by_another_tasks_own_metric(task, monkeypatch):
    monkeypatch.setattr(candidates, "DEPTHS", (2,))
    monkeypatch.setattr(candidates, "NARROWED", ())
    options = {"max_size_mb": 5, "small_models": ["none"], "max_steps": 2, "threads": 1, "baseline": False}
    distill(every_task.saved_teacher(task), None, every_task.write(task), "run", task=task, **options)
    assert report()["search"]["measure"] == TASKS[task].main_metric
    assert list(tried().values()) == [FINISHED]


def test_a_zero_shot_teachers_budget_cuts_the_small_model_alone(job):
    nli = tiny.save(tiny.teacher(classes=["contradiction", "neutral", "entailment"]), "nli")
    small = tiny.save(tiny.model(layers=2, width=8, spread=0.05).base_model, "small")
    options = {"class_names": tiny.CLASSES, "hypothesis_template": "it was {}.", "trim_vocabulary": True}
    distill(**job | {"teacher": nli}, max_size_mb=5, small_models=[small], baseline=False, **options)
    assert list(tried()) == ["ngrams", "small-2x8"]


def test_a_proxy_that_refuses_is_a_model_that_cannot_be_downloaded(monkeypatch):
    class ProxyError(Exception):
        """Like the HTTP client's, no OSError."""

    monkeypatch.setattr("hf_distill.models.hf_hub_download", mock.Mock(side_effect=ProxyError))
    assert not can_download(ENGLISH)


def test_ngrams_that_cannot_fit_every_row_keep_the_labelled_ones(job, taught, monkeypatch):
    monkeypatch.setattr(stages, "MOST_ROWS", 250)
    monkeypatch.setattr(stages, "make_trainer", making := mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        distill(**job, student="ngrams", unlabeled_data="more.csv", augment=3)
    fitted = making.call_args.args[1]
    assert (len(fitted), fitted.labelled.sum()) == (250, 200)


def test_variants_that_the_teacher_never_reached_cost_no_epochs(job, taught, monkeypatch):
    monkeypatch.setattr(stages, "train_student", training := mock.Mock(side_effect=KeyboardInterrupt))
    del job["num_train_epochs"]
    with pytest.raises(KeyboardInterrupt):
        distill(**job, max_drop=1, max_minutes=26, transformers_only=True, small_models=["none"], augment=3)
    assert training.call_args.args[3].num_train_epochs == 6


def test_a_search_that_runs_out_of_time_says_so_and_can_go_on(job, monkeypatch):
    monkeypatch.setattr(candidates, "DEPTHS", ())
    given = job | {"max_size_mb": 5, "transformers_only": True, "small_models": ["none"], "baseline": False}
    mine = tiny.write_csv("run/candidates/mine.csv", ROWS)

    distill(**given, max_minutes=1e-6)
    assert "Its training ended after 1 of 14 steps: out of time." in report()["notes"]
    curves = []
    monkeypatch.setattr("hf_distill.workflows.budget.curve", lambda *given: curves.append(curve(*given)) or curves[-1])
    distill(**given, max_minutes=5)
    assert tried() == {"teacher-2x8": "finished"}
    assert list(map(len, curves)) == [4]  # at the steps 4, 8, 12 and 14, as any other

    with pytest.raises(DistillError, match="No student can meet"):
        distill(**given, max_latency_ms=1e-4, overwrite=True)
    with pytest.raises(DistillError, match="which it reads"):
        distill(**given | {"teacher": "run/candidates/teacher-2x8"}, overwrite=True)
    assert json.loads(Path("run/candidates/teacher-2x8/distillation.json").read_text())["steps"] == 14
    assert mine.exists()


@pytest.fixture
def taught(monkeypatch):
    """The sizes of the teacher's batches, which take it a minute for every ten rows."""
    sizes, live = [], LiveTeacher.__call__
    monkeypatch.setattr(rationing, "FEWEST_ROWS", 80)
    monkeypatch.setattr(rationing, "time", SimpleNamespace(monotonic=lambda: 6.0 * sum(sizes)))
    monkeypatch.setattr(
        LiveTeacher,
        "__call__",
        lambda self, batch, names: sizes.append(len(batch["input_ids"])) or live(self, batch, names),
    )
    tiny.write_csv("more.csv", tiny.reviews(600, seed=11)[330:430])
    return sizes


def test_the_parts_of_the_teachers_pass_leave_no_copies_of_it(job, taught, monkeypatch):
    copies, alive = weakref.WeakSet(), []

    def watched(*given):
        model, device = placed(*given)
        copies.add(model)
        alive.append(len(copies))
        return model, device

    monkeypatch.setattr("hf_distill.teachers.live.placed", watched)
    with prepared(job | {"max_drop": 1, "small_models": ["none"], "teacher_dtype": "bf16"}) as (run, ready):
        rationing.extended(rationing.Ration(), run, ready, candidates.all_candidates(run, ready)[0])
    assert alive == [1] * 6  # the parts end after 80, 100, 125, 156, 195 and 200 rows


def test_a_slow_teacher_gets_half_of_the_minutes_and_twice_the_limit_adds_texts(job, taught, monkeypatch):
    learnt, train = [], stages.train_student
    monkeypatch.setattr(
        stages, "train_student", lambda run, job, *rest: learnt.append(job.lessons.gold()) or train(run, job, *rest)
    )
    monkeypatch.setattr(candidates, "DEPTHS", ())
    given = job | {"max_size_mb": 5, "transformers_only": True, "small_models": ["none"], "unlabeled_data": "more.csv"}

    for minutes in (26, 51):
        distill(**given, max_minutes=minutes, baseline=False)

    # The parts end at 80, 100, 125 and 156 rows, and the thirteenth minute ends within the last.
    (gold,) = learnt
    assert len(gold) == 125 < sum(taught) < 156
    assert None not in gold
    assert any("had time for 125 of the 300 texts" in note for note in report()["notes"])

    distill(**given, max_minutes=100, baseline=False)

    assert (sum(taught), len(learnt[1])) == (300, 300)
    assert not any("had time" in note for note in report()["notes"])


@pytest.mark.parametrize("options", [{"teacher_cache_max_gb": 1e-9}, {"alpha": 0}, {"max_steps": 1}])
def test_no_text_is_left_out_for_a_pass_that_would_be_wasted(job, taught, options):
    with prepared(job | {"max_drop": 1, "max_minutes": 1, "small_models": ["none"]} | options) as (run, ready):
        ration = rationing.extended(rationing.Ration(), run, ready, candidates.all_candidates(run, ready)[0])
    assert ration.rows == len(SPLITS["train"])
    assert len(taught) <= 1


def test_variants_are_the_first_to_be_left_out(job, taught):
    with prepared(job | {"max_drop": 1, "unlabeled_data": "more.csv", "augment": 3}) as (_, ready):
        assert list(rationing.Ration(300).of(ready)) == list(ready.lessons)[:300]
        assert len(ready.lessons) > 900


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_latency_ms": 1e-4}, "No student can meet --max_latency_ms 0.0001 on this machine: the fastest, a bag"),
        ({"max_size_mb": 1e-4}, "No student can meet --max_size_mb 0.0001: the smallest"),
        ({"max_size_mb": 0}, "max_size_mb is 0"),
        ({}, "have one chosen with --max_drop"),
        ({"student_layers": 1, "max_minutes": 5}, "max_minutes is for a budget"),
        ({"max_drop": 1, "hidden_weight": 1}, "logits alone"),
    ],
)
def test_an_impossible_budget_is_refused_before_the_teacher_is_trained(job, monkeypatch, options, message):
    monkeypatch.setattr(DistillationTrainer, "train", lambda *_: pytest.fail("It should have stopped earlier."))
    monkeypatch.setattr(candidates, "DEPTHS", ())
    base = tiny.save(tiny.model(spread=0.05).base_model, "base")
    with pytest.raises(DistillError, match=message):
        distill(**job | {"teacher": base}, **options)


def test_the_margin_follows_the_expected_best_of_normal_draws():
    # From the tables of order statistics: 0, 0.564 and 1.163 for one, two and five draws.
    assert [luck_margin(2**0.5, count) for count in (1, 2, 5)] == pytest.approx([0, 0.564, 1.163], abs=0.03)


def test_hope_is_the_largest_gain_seen_from_the_same_point():
    assert projected([0.5, 0.6], [[0.1, 0.7, 0.8], [0.2, 0.5, 0.7], []]) == pytest.approx(0.8)
    assert projected([0.5], []) is None


def test_a_training_that_would_not_finish_gives_way(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: state.global_step)
    monkeypatch.setattr("hf_distill.training.audition.time", clock)
    state, control = SimpleNamespace(global_step=0, max_steps=100), SimpleNamespace(should_training_stop=False)
    audition = Audition("accuracy", 0, [], deadline=60, gives_way=True)
    audition.on_train_begin(tiny.arguments(), state, control)
    while not control.should_training_stop:
        state.global_step += 1
        audition.on_step_end(tiny.arguments(), state, control)
    assert (state.global_step, audition.outcome) == (21, OUT_OF_TIME)

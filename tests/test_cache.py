import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from transformers import DataCollatorWithPadding, TrainerCallback

from hf_distill.compat import GROUP_BY_LENGTH
from hf_distill.teachers.store import RowStore
from tests import tiny

CACHE = Path("out/teacher_cache")


def run(**options):
    """The trainer after training, and the number of rows that the teacher was run on."""
    trainer = tiny.trainer(**{"hidden_weight": 1, "per_device_train_batch_size": 4, "num_train_epochs": 2, **options})
    rows = tiny.count_rows(trainer.teacher_model)
    trainer.train()
    return trainer, sum(rows)


def cache_bytes():
    return sum(path.stat().st_size for path in CACHE.iterdir())


@pytest.mark.parametrize("container", [lambda data: data, list])
def test_the_teacher_runs_once_for_each_distinct_input(container):
    data = container(tiny.dataset().select([*range(16), 0, 0, 0, 5]))
    assert run(train_dataset=data, per_device_train_batch_size=20)[1] == 16
    assert run(train_dataset=data)[1] == 0


@pytest.mark.parametrize("grouping", [{}, GROUP_BY_LENGTH])
def test_live_cold_and_warm_runs_end_alike_with_dropout_on(grouping):
    runs = [run(model=tiny.model(dropout=0.1), teacher_cache=mode, **grouping) for mode in ("off", "on", "on")]
    (live, _), (cold, _), (warm, _) = runs
    assert [rows for _, rows in runs] == [32, 16, 0]
    assert tiny.distance(cold, warm) == 0
    assert tiny.distance(live, cold) < 1e-5


def batches_shown(**options):
    """The shape of each batch that the teacher was run on."""
    trainer, shapes = (
        tiny.trainer(**{"train_dataset": tiny.dataset(64), "per_device_train_batch_size": 4, **options}),
        [],
    )
    trainer.teacher_model.register_forward_pre_hook(
        lambda _, args, kwargs: shapes.append(tuple(kwargs["input_ids"].shape)), with_kwargs=True
    )
    trainer.train()
    return shapes


@pytest.mark.parametrize("container", [lambda data: data, list])
def test_after_the_first_step_the_teacher_runs_once_in_large_batches_from_long_to_short(container):
    first, *rest = batches_shown(train_dataset=container(tiny.dataset(64)))
    rows, lengths = map(list, zip(*rest))
    assert (first[0], sum(rows)) == (4, 60)
    assert 4 < max(rows) <= 32
    assert lengths == sorted(lengths, reverse=True)


def test_a_large_batch_that_does_not_fit_is_left_to_training_and_the_pass_goes_on():
    trainer, rows = tiny.trainer(train_dataset=tiny.dataset(64), per_device_train_batch_size=4), []

    def shown(_module, _args, kwargs):
        rows.append(len(kwargs["input_ids"]))
        if len(rows) == 2:
            raise torch.OutOfMemoryError

    trainer.teacher_model.register_forward_pre_hook(shown, with_kwargs=True)
    trainer.train()
    assert rows[2] > 4
    assert sum(rows) - rows[1] == 64


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"max_steps": 3}, [4] * 3),
        ({"alpha": 0}, []),
        ({"data_collator": lambda rows: DataCollatorWithPadding(tiny.tokenizer())(rows)}, [4] * 16),
        ({"processing_class": tiny.tokenizer(padding_side="left")}, [4] * 16),
    ],
)
def test_no_row_is_computed_ahead_that_training_may_not_read(options, rows):
    assert [shape[0] for shape in batches_shown(**options)] == rows


def test_a_teacher_that_takes_any_keyword_is_not_shown_the_column_of_lengths():
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = tiny.teacher()

        def forward(self, **inputs):
            return self.inner(**inputs).logits

    data = tiny.dataset().map(lambda row: {"length": len(row["input_ids"])})
    assert run(teacher_model=Wrapper(), train_dataset=data, hidden_weight=0)[1] == 16


def test_storage_in_bf16_moves_the_hidden_term_by_less_than_the_documented_bound():
    live, cached = (tiny.logged(run(bf16=True, teacher_cache=mode)[0], "hidden_loss")[0] for mode in ("off", "on"))
    assert 0 < abs(cached - live) < 1e-3 * live


def test_what_changes_the_targets_misses_and_what_does_not_hits():
    run()
    changed = tiny.teacher()
    changed.bert.encoder.layer[1].output.dense.weight.data[3, 3] += 1e-3
    edited = tiny.dataset().map(
        lambda row, i: {"input_ids": [2, 1 if i == 0 else row["input_ids"][1], *row["input_ids"][2:]]}, True
    )
    assert run(teacher_model=changed)[1] == 16
    assert run(teacher_model=tiny.teacher(hidden_act="relu"))[1] == 16
    assert run(layer_map="last")[1] == 16
    assert run(train_dataset=edited)[1] == 1
    cached, rows = run(temperature=2, teacher_model=tiny.teacher())
    assert rows == 0
    assert tiny.distance(cached, run(temperature=2, teacher_cache="off")[0]) < 1e-5
    assert run(bf16=True)[1] == 16


def test_left_padding_is_part_of_the_key():
    left = tiny.tokenizer(padding_side="left")
    live, cached = (run(processing_class=left, teacher_cache=mode, num_train_epochs=3)[0] for mode in ("off", "on"))
    assert tiny.distance(live, cached) < 1e-5


def test_random_masking_never_meets_a_stale_target_and_auto_gives_up():
    def masking():
        generator = torch.Generator().manual_seed(0)

        def collate(examples):
            batch = DataCollatorWithPadding(tiny.tokenizer())(examples)
            batch["input_ids"][:, :3] = torch.randint(5, 60, (len(examples), 3), generator=generator)
            return batch

        return collate

    def stored(trainer):
        (store,) = trainer.teachers.members[0].source.stores.values()
        return store._connect().execute("SELECT count(*) FROM rows").fetchone()[0]

    live, auto, on = (
        run(data_collator=masking(), teacher_cache=mode, teacher_cache_dir=mode, num_train_epochs=4)[0]
        for mode in ("off", "auto", "on")
    )
    assert tiny.distance(live, auto) < 1e-5
    assert (stored(auto), stored(on)) == (32, 64)


@pytest.mark.parametrize("through_data", [True, False])
def test_a_teacher_that_changes_is_not_cached(through_data):
    def moving(mode):
        teacher = tiny.teacher()

        class Drift(TrainerCallback):
            def on_step_end(self, *args, **kwargs):
                for parameter in teacher.parameters() if through_data else teacher.bert.pooler.parameters():
                    (parameter.data if through_data else parameter).mul_(0.9)

        return run(teacher_model=teacher, callbacks=[Drift()], teacher_cache=mode)[0]

    assert tiny.distance(moving("on"), moving("off")) < 1e-5
    assert tiny.distance(run()[0], run(teacher_cache="off")[0]) < 1e-5


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: b"not a database" * 100,
        lambda content: content[:-3000] + bytes(1000) + content[-2000:],
    ],
)
def test_a_damaged_cache_is_rebuilt(damage):
    intact, _ = run()
    (path,) = CACHE.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    again, rows = run()
    assert rows > 0
    assert tiny.distance(intact, again) < 1e-5
    assert run()[1] == 0


def test_the_cache_is_readable_by_its_owner_only_and_can_live_elsewhere():
    run(teacher_cache_dir="shared/cache")
    (path,) = Path("shared/cache").iterdir()
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]
    assert not CACHE.exists()


def test_rows_past_the_cap_run_live():
    options = {"train_dataset": tiny.dataset(128), "learning_rate": 1e-3}
    capped, rows = run(teacher_cache_max_gb=200e-6, **options)
    assert 128 < rows < 256
    assert cache_bytes() <= 200_000
    assert tiny.distance(capped, run(teacher_cache="off", **options)[0]) < 1e-5


def test_two_runs_at_once_share_a_named_cache():
    script = (
        "from tests import tiny; tiny.trained(hidden_weight=1, teacher_cache_dir='shared', "
        "train_dataset=tiny.dataset(600), per_device_train_batch_size=2, learning_rate=0, seed={})"
    )
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda seed: tiny.python("-c", script.format(seed)), (1, 2)))
    options = {"train_dataset": tiny.dataset(600), "num_train_epochs": 1, "per_device_train_batch_size": 600}
    cached, rows = run(teacher_cache_dir="shared", **options)
    assert rows == 0
    assert tiny.distance(cached, run(teacher_cache="off", **options)[0]) < 1e-5


def test_the_least_recently_used_file_is_evicted_and_other_files_are_not():
    Path("notes.txt").write_text("mine")
    for name in ("old", "recent", "new"):
        store = RowStore(Path(), name, max_bytes=3_500_000, in_use=set())
        assert store.read([b"key"]) == {}
        store.write({b"key": bytes(1_000_000)})
    assert sorted(path.stem for path in Path().iterdir()) == ["new", "notes", "recent"]


def test_a_teachers_other_adapter_is_another_teacher():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["query"], init_lora_weights=False)
    teacher = peft.get_peft_model(tiny.teacher(), config, "first")
    teacher.add_adapter("second", config)
    rows = []
    for adapter in ("first", "second", "first"):
        teacher.set_adapter(adapter)
        rows.append(run(teacher_model=teacher, hidden_weight=0)[1])
    assert rows == [16, 16, 0]

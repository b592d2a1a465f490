"""The benchmarks run, on tiny models. Their peers are not installed for the tests, and no time is asserted."""

import re

import pytest
from datasets import Dataset

from tests import tiny, writers


def benchmark(name, *flags):
    return tiny.python("-m", f"benchmarks.{name}", *flags).stdout


def test_scale():
    assert "caching" in benchmark("scale", "--rows", 300, 600)


def test_the_speed_settings(trained_teacher):
    flags = ["--teacher", trained_teacher, "--data", tiny.write_csv("a.csv", tiny.reviews(32)), "--rows", 32]
    assert "teacher outputs cached" in benchmark("fast_path", *flags)


def test_training(trained_teacher):
    flags = ["--teacher", trained_teacher, "--data", tiny.write_csv("a.csv", tiny.reviews(160)), "--rows", 96]
    table = benchmark("training", *flags, "--epochs", 2, "--sides", "ours", "textbook")
    assert re.findall(r"^(ours|textbook) +(\d)", table, re.MULTILINE) == [("ours", "2"), ("textbook", "1")]


def test_serving(exported):
    flags = ["--student", exported, "--data", tiny.write_csv("a.csv", tiny.reviews(160)), "--threads", 1]
    assert re.search(r"Validation accuracy +100.00", benchmark("serving", *flags, "--peers"))


def test_the_memory_of_the_loss():
    table = benchmark("loss_memory", "--tokens", 64, "--vocabulary", 500, "--width", 8)
    plain, chunked = map(float, re.findall(r"^(?:Plain|In chunks) +([\d.]+)", table, re.MULTILINE))
    assert chunked == pytest.approx(plain, abs=1e-4)


def test_language_models():
    for split, count in (("train", 16), ("validation", 12), ("test", 12)):
        Dataset.from_list(writers.chats(count)).to_parquet(f"chats/{split}.parquet")
    flags = ["--teacher", writers.save(writers.teacher(), "teacher"), "--data", "chats", "--rows", 16, "--layers", 2]
    table = benchmark("language_models", *flags, "--sides", "ours-stored")
    whole, top = map(float, table.split()[-2:])
    assert 0 < top <= whole

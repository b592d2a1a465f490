"""The benchmarks run, on tiny models. Their peers are not installed for the tests, and no time is asserted."""

import re

from tests import tiny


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

"""What the user sees in the terminal: our messages and progress, and none of the libraries' chatter."""

import logging
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import datasets
import huggingface_hub.utils
import transformers
from tqdm.auto import tqdm

SECONDS_BETWEEN_LOGGED_BARS = 30


def is_main_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    if is_main_process():
        encoding = sys.stdout.encoding or "utf-8"  # a class name that the terminal cannot show must not end the run
        print(message.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def progress(
    description: str, items: Iterable[Any] | None = None, total: int | None = None, done: int = 0, leave: bool = True
) -> tqdm:
    """A bar with the time left. In a log file it is redrawn only now and then."""
    terminal = sys.stderr.isatty()
    interval = 0.2 if terminal else SECONDS_BETWEEN_LOGGED_BARS
    return tqdm(
        items,
        desc=description,
        total=total,
        initial=done,
        leave=leave or not terminal,
        position=None if terminal else 0,  # a bar beneath another moves the cursor, which litters a file
        disable=not is_main_process(),
        mininterval=interval,
        maxinterval=max(interval, 10),
        smoothing=0.02,  # batches of short and long texts alternate, which would make the estimate jump
        bar_format="{desc}: {percentage:3.0f}%|{bar:20}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left{postfix}]",
    )


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide the libraries' warnings and bars, except the bars of downloads."""
    with ExitStack() as restore:
        restore.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        restore.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.WARNING)
        if not datasets.are_progress_bars_disabled():
            restore.callback(datasets.enable_progress_bars)
            datasets.disable_progress_bars()
        if transformers.logging.is_progress_bar_enabled():
            restore.callback(transformers.logging.enable_progress_bar)
            transformers.logging.disable_progress_bar()  # which turns off the Hub's bars as well
            huggingface_hub.utils.enable_progress_bars()
        yield

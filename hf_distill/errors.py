"""The error that hf_distill raises for anything its user can fix."""

from collections.abc import Iterable, Iterator

LONGEST_QUOTE = 600


class DistillError(ValueError):
    """Bad input. The message names the cause and the fix, and the command line prints nothing else."""


class GateError(DistillError):
    """The job is finished and every file is kept, but the student missed a limit such as `max_drop`."""


def not_finite(what: str) -> DistillError:
    return DistillError(
        f"{what} are not finite (NaN or infinite). Check the model's weights; if it overflows in fp16, run it in bf16 "
        "or fp32."
    )


def listed(values: Iterable[object], most: int = 12) -> str:
    """Spell out values for a message, without flooding the terminal."""
    quoted = [repr(value) for value in values]
    rest = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error and those that led to it. Libraries often wrap the one that tells what happened."""
    while error is not None:
        yield error
        error = error.__context__


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote inside one of ours."""
    line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return line if len(line) <= LONGEST_QUOTE else f"{line[:LONGEST_QUOTE]}..."

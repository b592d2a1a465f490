"""One file for each task. No other code asks which task it is dealing with."""

from collections.abc import Callable, Sequence

from hf_distill.data.columns import first_named, matching_column
from hf_distill.data.corpus import Named, find_columns
from hf_distill.data.table import LABEL_NAMES, Table
from hf_distill.errors import DistillError, listed
from hf_distill.heads import Head
from hf_distill.tasks.base import Task
from hf_distill.tasks.base.training import Example
from hf_distill.tasks.causal_lm import CausalLM
from hf_distill.tasks.embeddings import Embeddings
from hf_distill.tasks.image_classification import ImageClassification
from hf_distill.tasks.masked_lm import MaskedLM
from hf_distill.tasks.multi_label import MultiLabel
from hf_distill.tasks.question_answering import QuestionAnswering
from hf_distill.tasks.regression import Regression
from hf_distill.tasks.reranking import Reranking
from hf_distill.tasks.seq2seq import Seq2Seq
from hf_distill.tasks.text_classification import TextClassification
from hf_distill.tasks.token_classification import TokenClassification

# Where several would do, the first is taken.
KINDS = (
    *(TextClassification, TokenClassification, MultiLabel, QuestionAnswering, Reranking, Regression),
    *(ImageClassification, Embeddings, MaskedLM, CausalLM, Seq2Seq),
)
TASKS: dict[str, Task] = {kind.name: kind() for kind in KINDS}


def task_named(name: str) -> Task:
    if name not in TASKS:
        raise DistillError(f"There is no task {name!r}. Use one of {listed(TASKS, most=20)}.")
    return TASKS[name]


def check_fit(task: Task, head: Head, role: str) -> None:
    if not task.fits(head):
        others = [name for name, each in TASKS.items() if each.fits(head)]
        advice = f"It is one for the task {' or '.join(others)}" if others else "hf_distill has no task for it"
        raise DistillError(f"The {role} is {head}, which does not do the task {task.name}. {advice}.")


def task_of(heads: Sequence[Head], example: Example | None = None, role: str = "model") -> Task:
    """The task that these models are built for. Among several, an example of the data decides."""
    fitting = [task for task in TASKS.values() if task.fits(heads[0])]
    if not fitting:
        raise DistillError(
            f"The {role} is {heads[0]}, and hf_distill has no task for it. It does {listed(TASKS, most=20)}."
        )
    fitting = [task for task in fitting if all(map(task.fits, heads))] or fitting
    example = example or {}
    told = [task for task in fitting if example.keys() & task.telling_keys]
    return next((task for task in told or fitting if task.suits_example(example)), fitting[0])


def task_for_data(head: Head, tables: Sequence[Table], named: Named) -> Task:
    """The teacher's own task if the data suits that, and otherwise the one that the labels are for."""
    fitting = [task for task in TASKS.values() if task.fits(head)]
    trained_for = [task for task in fitting if not task.learns_without_labels]
    pretrained_on = [task for task in fitting if task.learns_without_labels]
    generating = [task for task in fitting if task.generates]
    others = [
        task for task in TASKS.values() if not task.learns_without_labels and head.main_input in (None, task.main_input)
    ]
    has_class_column = bool(named.label or first_named(tables[0].columns, LABEL_NAMES))
    choices: list[tuple[list[Task], Callable[[Task], int]]] = [
        (trained_for + pretrained_on, lambda task: _columns_read(task, tables, named, labelled=True)),
        (trained_for, lambda task: _columns_read(task, tables, named, labelled=False) or len(trained_for) == 1),
        (others[:1] * has_class_column, lambda task: _columns_read(task, tables, named, labelled=True)),
        (generating, lambda task: not named.label and _columns_read(task, tables, named, labelled=False)),
        (others, lambda task: _columns_read(task, tables, named, labelled=True)),
        (pretrained_on, lambda _: _columns_read(others[0], tables, named, labelled=False)),
    ]
    for tasks, read in choices:
        # A question with its context, say, explains more of a table than a text alone.
        if tasks and read(best := max(tasks, key=read)):
            return best
    return (trained_for or generating * (not has_class_column) or others)[0]


def _columns_read(task: Task, tables: Sequence[Table], named: Named, labelled: bool) -> int:
    """How many columns the task's inputs are, or 0 if the data does not suit it."""
    try:
        columns, labels = find_columns(task, tables, named)
        table = next((each for each in tables if labels and matching_column(each, labels[0])), tables[0])
        suits = bool(labels) == labelled and task.suits(
            table, [matching_column(table, name) or name for name in labels]
        )
    except DistillError:
        return 0
    return len(columns.texts) * suits

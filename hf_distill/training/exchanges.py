"""From a language model's rows of text to its tokenized ones, with the teacher's completions where those are due."""

import tempfile
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import datasets

from hf_distill.console import say
from hf_distill.data.table import Table
from hf_distill.data.token_labels import read_cell
from hf_distill.errors import DistillError
from hf_distill.exchanges import CHAT, REPLY, Exchange
from hf_distill.inference import TorchPredictor
from hf_distill.languages import set_languages
from hf_distill.results import OTHER_TOKENIZER
from hf_distill.serving.chat import DATE_IN_TRAINING
from hf_distill.tasks.base.generating import EXCHANGE
from hf_distill.teachers.retokenizing import same_tokens
from hf_distill.teachers.top_tokens import COUNT, RECORDS
from hf_distill.teachers.writer import Writer
from hf_distill.training.setup import first_examples

ROWS_AT_A_TIME = 256


@dataclass
class ExchangeEncoder:
    task: Any
    decoder: Any
    args: Any
    teacher: TorchPredictor | None
    """It completes the prompts that have no completion."""
    only_writes: bool
    """Whether its tokens are others than the student's, so that its logits are of no use."""
    unknown: Mapping[int, str]
    """The student's added tokens that a teacher who reads its rows lacks, by their ids."""
    files: Any = field(default_factory=lambda: tempfile.TemporaryDirectory(prefix="hf_distill_tokens_"))
    _writer: Writer | None = None

    @classmethod
    def for_models(
        cls, task: Any, student: tuple[Any, Any], teachers: Sequence[tuple[Any, Any]], args: Any
    ) -> ExchangeEncoder:
        """Each model comes with its tokenizer."""
        if student[0] is None or not task.can_serve(student[1]):
            raise DistillError("A language model needs its fast tokenizer. Pass it as processing_class.")
        sides = [(model, task.load_processor(model) if own is None else own) for model, own in teachers]
        set_languages([student, *((model, own or student[1]) for model, own in sides)])
        shared = all(own is None or same_tokens(student[1], own, may_have_more=True) for _, own in sides)
        if not shared and (len(sides) > 1 or args.on_policy or args.hidden_weight or args.losses):
            raise DistillError(
                f"{OTHER_TOKENIZER} Use one teacher and no on_policy, hidden_weight or losses, or a student with the "
                "teacher's tokenizer."
            )
        if not shared:
            say(OTHER_TOKENIZER)
        teacher = None
        if sides:
            model, own = sides[0][0], student[1] if shared else sides[0][1]
            teacher = TorchPredictor(task, model, own, task.decoder(model, own, args.max_length))
        reading = [student[0], *(model for model, _ in sides if shared)]
        context = min(task.serving_settings(model, student[1], None)["context"] for model in reading)
        length = min(context, args.max_length or task.usual_length)
        decoder = task.decoder(*student, length, context=context, date=DATE_IN_TRAINING)
        # One that was resized to the student's tokenizer may still be stored with its older one.
        others = [
            own for model, own in sides if shared and model.config.get_text_config().vocab_size != len(student[1])
        ]
        known = [own.get_vocab() for own in others if own is not None]
        added = student[1].get_added_vocab().items()
        unknown = {number: token for token, number in added if any(token not in each for each in known)}
        return cls(task, decoder, args, teacher, not shared, unknown)

    @property
    def rewrites(self) -> bool:
        """Whether the teacher replaces the completions that the rows have, too."""
        return bool(self.only_writes or self.args.teacher_completions)

    def __call__(self, dataset: Any, training: bool) -> Any:
        """One that is tokenized already is returned as it is."""
        if isinstance(dataset, dict):
            return {name: self(each, training) for name, each in dataset.items()}
        examples = first_examples(dataset)
        if not examples or "input_ids" in examples[0]:
            if examples and training and (self.rewrites or self.args.soft_label_column):
                raise DistillError("The teacher's completions and stored soft labels need rows of text, not tokens.")
            return dataset
        names, is_stream = list(examples[0]), isinstance(dataset, datasets.IterableDataset)
        read = self._reader(examples, training)

        def tokenized(columns: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
            rows = (read(dict(zip(names, cells))) for cells in zip(*(columns[name] for name in names)))
            return self._tokenized([Exchange(*row) for row in rows if row], training, together=not is_stream)

        options = {"batched": True, "batch_size": ROWS_AT_A_TIME, "remove_columns": names}
        if is_stream:
            if self.args.dataloader_num_workers:
                raise DistillError(
                    "A stream of texts is tokenized beside the teacher, which may have to complete them. Drop "
                    "dataloader_num_workers, or tokenize the stream yourself."
                )
            return dataset.map(tokenized, **options)
        if not isinstance(dataset, datasets.Dataset):
            if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
                raise DistillError("Give a stream of texts as a `datasets.IterableDataset`, or tokenize it yourself.")
            dataset = datasets.Dataset.from_list([dataset[index] for index in range(len(dataset))])
        name = uuid.uuid4().hex
        options |= {"new_fingerprint": name, "cache_file_name": f"{self.files.name}/{name}.arrow"}
        if not len(rows := dataset.with_format(None).map(tokenized, **options)):
            raise DistillError("No row has a token to score. Give texts of two tokens or more, or completions.")
        if self.teacher and self.only_writes and not getattr(self.teacher.model, "hf_device_map", None):
            self.teacher.model.cpu()  # the student gets its room
        self._writer = None  # it may hold a copy of the teacher
        return rows

    def _reader(self, examples: Sequence[Any], training: bool) -> Any:
        if EXCHANGE in examples[0]:
            return lambda row: row[EXCHANGE]
        table, args = Table("the data set", list(examples[0]), iter(examples)), self.args
        table.columns = [name for name in table.columns if name != args.soft_label_column]
        columns = self.task.columns.find(table, args.text_column, args.text_pair_column)
        columns = replace(columns, soft_label=args.soft_label_column if training else None)
        example = self.task.reader(table, columns, (), int)
        return lambda row: (value := columns.read(row)) and example(row, value)[0]

    def _tokenized(self, exchanges: list[Exchange], training: bool, together: bool) -> dict[str, list[Any]]:
        # Without a teacher, a chat that ends in a question still has its earlier answers.
        lacking = [not each.is_whole and bool(self.teacher or each.form != CHAT) for each in exchanges]
        due = [place for place, lacks in enumerate(lacking) if lacks or (training and self.rewrites)]
        if due:
            for place, written in zip(due, self._written([exchanges[place] for place in due], together)):
                is_sole_lesson = training and self.rewrites and written.is_chat  # its earlier answers are the data's
                exchanges[place] = written._replace(form=REPLY) if is_sole_lesson else written
        stored, feeder = training and self.args.soft_label_column, self.decoder.feeder
        names = ["input_ids", "labels", self.args.length_column_name, *((RECORDS, COUNT) if stored else ())]
        rows = []
        for exchange in exchanges:
            lines = feeder.lines(exchange)
            targets = list(map(feeder.targets, lines))
            records = read_cell(exchange, [token for own in targets for token in own]) if stored else None
            for line, own in zip(lines, targets):
                if training and self.unknown and (found := self.unknown.keys() & {*line.ids, *own}):
                    raise DistillError(
                        f"The training rows hold {self.unknown[min(found)]!r}, a token of the student's that the "
                        "teacher lacks. Give the student the teacher's tokenizer, or fine-tune the teacher with that "
                        "token and pass its tokenizer as teacher_processing_class."
                    )
                rows.append([line.ids, line.labels, len(line)])
                if records is not None:
                    rows[-1] += [records[: len(own)].tobytes(), records["ids"].shape[1]]
                    records = records[len(own) :]
        return {name: [row[place] for row in rows] for place, name in enumerate(names)}

    def _written(self, exchanges: list[Exchange], together: bool) -> list[Exchange]:
        if self.teacher is None:
            raise DistillError(
                f"No teacher model is there to complete {exchanges[0].prompt!r:.60}. Give one, or give every row a "
                "completion and drop teacher_completions."
            )
        if self._writer is None:
            say("The teacher writes completions.")
            self._writer = Writer(self.teacher, self.args)
        return self._writer.complete(exchanges, together)

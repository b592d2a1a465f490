"""The columns for each kind of input that a decoder `reads`."""

from hf_distill.data.exchanges import ExchangeColumns
from hf_distill.data.inputs import CandidateColumns, Columns, ImageColumns, QuestionColumns, WordColumns

INPUTS: dict[str, type[Columns]] = {
    "texts": Columns,
    "words": WordColumns,
    "questions": QuestionColumns,
    "candidates": CandidateColumns,
    "images": ImageColumns,
    "exchanges": ExchangeColumns,
}

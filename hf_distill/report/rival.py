"""The cheap rival that a text classifier has to beat: a bag of n-grams, trained on the labels alone."""

import copy
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from hf_distill.data.rows import ROWS_AT_A_TIME, Rows
from hf_distill.deploy.export import export_onnx
from hf_distill.inference import TorchPredictor
from hf_distill.judging import Judge
from hf_distill.report.contenders import Contender, as_served
from hf_distill.students.linear import MOST_CHARACTERS, MOST_ROWS, calibrate_ngrams, fit_ngrams, ngram_student

ROWS_VALIDATED, CHARACTERS_VALIDATED = 5000, 1_000_000


def ngram_rival(
    student: TorchPredictor, classes: Sequence[str], train: Rows, validation: Rows | None, folder: Path
) -> Contender:
    """It reads the student's tokens. Its penalty is chosen on the validation rows, or else on a tenth of `train`."""
    task, tokenizer, limit = student.task, copy.deepcopy(student.processor), student.decoder.settings["max_length"]
    rows = train[train.labelled].sample(MOST_ROWS, MOST_CHARACTERS)
    if validation is None or not validation.labelled.any():
        validation, rows = rows[: len(rows) // 10], rows[len(rows) // 10 :]
    scored = validation[validation.labelled].sample(ROWS_VALIDATED, CHARACTERS_VALIDATED)
    model, labels = ngram_student(classes, len(rows)), torch.from_numpy(rows.labels)
    predictor = TorchPredictor(task, model, tokenizer, task.decoder(model, tokenizer, limit))
    batches = (
        predictor.tensors(task.processed(tokenizer, each.inputs(), limit)) for each in rows.chunks(ROWS_AT_A_TIME)
    )
    judge = Judge(task, predictor, classes, ROWS_AT_A_TIME)
    fit_ngrams(model, batches, partial(cross_entropy, target=labels), lambda: judge.main_score(scored))
    calibrate_ngrams(model, judge.outputs(scored.inputs(), scored.gold()), scored.gold())
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    return as_served(
        export_onnx(folder, task=task.name, max_length=limit), task, classes, model.num_parameters(), "rival"
    )

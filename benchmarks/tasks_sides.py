"""The peers of the benchmark of tasks, each as its documentation uses it: fp32 on a CPU, with shuffled batches."""

import copy
import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from datasets import Dataset
from PIL import Image
from torch.utils.data import DataLoader

from hf_distill import make_student
from hf_distill.hardware import usable_cores
from hf_distill.tasks.base import Task
from hf_distill.workflows.preparation import Job

LEARNING_RATE = 1e-4


def textbrewer(job: Job, layers: int, batch_size: int, epochs: int, folder: Path) -> None:
    """With the two pairs of hidden states that its README matches."""
    import textbrewer as library

    task, teacher, tokenizer = job.task, copy.deepcopy(job.trained_teacher.model).eval(), job.trained_teacher.processor
    student, decoder = (
        make_student(teacher, layers).train(),
        job.trained_teacher.predictor(job.classes.names, None).decoder,
    )
    rows = job.splits.train.dataset(partial(task.encode, decoder=decoder, processor=tokenizer))
    rows = rows.select_columns(
        [name for name in (*tokenizer.model_input_names, *task.label_names) if name in rows.column_names]
    )
    pad = task.collator(tokenizer)

    def adaptor(batch: dict[str, Any], outputs: Any) -> dict[str, Any]:
        mask = batch["attention_mask"]
        named = {"logits": [outputs[name] for name in task.output_names], "hidden": outputs.hidden_states}
        return (
            named
            | {"inputs_mask": mask, "losses": outputs.loss}
            | ({"logits_mask": mask} if task.soft_unit == "token" else {})
        )

    pairs = [(0, 0), (2, 2 * teacher.config.num_hidden_layers // layers)]
    loss = library.DistillationConfig(
        temperature=4,
        hard_label_weight=0.3,
        kd_loss_type="mse" if task.fixed_outputs else "ce",
        intermediate_matches=[
            {"layer_S": ours, "layer_T": theirs, "feature": "hidden", "loss": "hidden_mse", "weight": 1}
            for ours, theirs in pairs
        ],
    )
    run = library.TrainingConfig(output_dir=str(folder), device="cpu", ckpt_epoch_frequency=epochs)
    loader: Any = DataLoader(rows, batch_size, shuffle=True, collate_fn=lambda batch: dict(pad(batch)))
    with (distiller := library.GeneralDistiller(run, loss, teacher, student, adaptor, adaptor)):
        optimizer = torch.optim.AdamW(student.parameters(), LEARNING_RATE)
        distiller.train(optimizer, loader, num_epochs=epochs, max_grad_norm=1.0, output_hidden_states=True)


def sentence_transformers(job: Job, layers: int, batch_size: int, epochs: int, folder: Path) -> None:
    """Its example of layer reduction: the teacher's embeddings are computed once, and are the labels of an MSE."""
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer.losses import MSELoss

    teacher = library.SentenceTransformer(job.trained_teacher.model.name_or_path)
    student, texts = copy.deepcopy(teacher), [text for each in job.splits.train.inputs() for text in each]
    _keep_layers(student[0].auto_model, layers)
    rows = Dataset.from_dict({"sentence": texts, "label": teacher.encode(texts).tolist()})
    args = library.SentenceTransformerTrainingArguments(**_arguments(folder, batch_size, epochs))
    library.SentenceTransformerTrainer(student, args, rows, loss=MSELoss(student)).train()
    student.save(str(folder / "peer"), create_model_card=False)


def cross_encoder(job: Job, layers: int, batch_size: int, epochs: int, folder: Path) -> None:
    """Its example of margin MSE, on the teacher's scores computed once."""
    from sentence_transformers import cross_encoder as library
    from sentence_transformers.cross_encoder.losses import MarginMSELoss

    teacher, groups = library.CrossEncoder(job.trained_teacher.model.name_or_path), job.splits.train.inputs()
    student = copy.deepcopy(teacher)
    _keep_layers(student.model.base_model, layers)
    scores = teacher.predict([(query, each) for query, *candidates in groups for each in candidates])
    columns = {f"text_{index}": list(texts) for index, texts in enumerate(zip(*groups))}
    rows = Dataset.from_dict(columns | {"label": scores.reshape(len(groups), -1).tolist()})
    args = library.CrossEncoderTrainingArguments(**_arguments(folder, batch_size, epochs))
    library.CrossEncoderTrainer(student, args, rows, loss=MarginMSELoss(student)).train()
    student.save(str(folder / "peer"), create_model_card=False)


def _keep_layers(encoder: Any, layers: int) -> None:
    encoder.encoder.layer = encoder.encoder.layer[:: encoder.config.num_hidden_layers // layers]
    encoder.config.num_hidden_layers = layers


def _arguments(folder: Path, batch_size: int, epochs: int) -> dict[str, Any]:
    sizes = {"per_device_train_batch_size": batch_size, "num_train_epochs": epochs, "learning_rate": LEARNING_RATE}
    return {"output_dir": str(folder / "peer"), "save_strategy": "no", "report_to": "none", "bf16": False, **sizes}


def optimum(student: Path, task: Task, folder: Path) -> Callable[[list[Any]], object]:
    """Its dynamic int8 for AVX-512 VNNI, behind a pipeline."""
    import onnxruntime
    from optimum import onnxruntime as library

    kind = getattr(library, f"ORTModelFor{task.head.replace('Model', 'FeatureExtraction')}")
    preset = library.AutoQuantizationConfig.avx512_vnni(is_static=False, per_channel=False)
    exported = kind.from_pretrained(student, export=True)  # its files last as long as it does
    library.ORTQuantizer.from_pretrained(exported).quantize(preset, folder)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    model = kind.from_pretrained(folder, file_name="model_quantized.onnx", session_options=options)
    if task.main_input == "pixel_values":
        processor = transformers.AutoImageProcessor.from_pretrained(student)
        classify = transformers.pipeline(task.pipeline_tag, model, image_processor=processor, framework="pt", top_k=1)
        return lambda files: _answer(classify, [Image.open(io.BytesIO(each)) for each in files])
    tokenizer = transformers.AutoTokenizer.from_pretrained(student)
    if task.pipeline_tag == "sentence-similarity":
        return partial(_embed, model, tokenizer)
    tag = task.exported_as or task.pipeline_tag
    settings: dict[str, Any] = {
        "text-classification": {"truncation": True},
        "token-classification": {"aggregation_strategy": "first"},
        "fill-mask": {"top_k": 1},
    }.get(tag, {})  # type: ignore[assignment]
    pipeline = transformers.pipeline(tag, model, tokenizer=tokenizer, framework="pt")
    keys = ("question", "context") if tag == "question-answering" else ("text", "text_pair")
    return lambda inputs: _answer(
        pipeline, [each if isinstance(each, str) else dict(zip(keys, each)) for each in inputs], **settings
    )


def _embed(model: Any, tokenizer: Any, texts: list[str]) -> object:
    """Sorted by length, as sentence-transformers does."""
    texts, vectors = sorted(texts, key=len), []
    for start in range(0, len(texts), 32):
        batch = tokenizer(texts[start : start + 32], padding=True, truncation=True, return_tensors="np")
        vectors.append((model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1))
    return vectors


def _answer(pipeline: Any, inputs: list[Any], **settings: Any) -> object:
    """torch only does the softmax, and its idle threads would take cores from the model."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return pipeline(inputs, batch_size=min(8, len(inputs)), **settings)
    finally:
        torch.set_num_threads(threads)

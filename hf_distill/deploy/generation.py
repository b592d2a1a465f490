"""A language model's two graphs, each with a key-value cache, and their check against PyTorch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn
from transformers import DynamicCache, EncoderDecoderCache

from hf_distill.compat import cache_keyword
from hf_distill.deploy.convert import converting
from hf_distill.deploy.graph import publish_graph, save_draft
from hf_distill.deploy.rewrites.blocks import outlying_features, quantize_blocks
from hf_distill.deploy.rewrites.encode_once import encode_once
from hf_distill.deploy.verify import agree, refusal
from hf_distill.deploy.with_torch import OPSET
from hf_distill.errors import DistillError, first_line
from hf_distill.inference import TorchPredictor
from hf_distill.serving.generating import DECODER_IDS, KEPT, PAST, PRESENT, Graph
from hf_distill.serving.manifest import FP32_FILE, INT8_FILE, ONNX_FOLDER
from hf_distill.serving.predictor import Predictor
from hf_distill.serving.samples import SAMPLE_TEXTS
from hf_distill.serving.sequences import Line, Sampling

# Each has a size of its own, and none is 1, so that the trace takes no size for a constant.
ROWS, NEW, EARLIER, SOURCE = 2, 3, 4, 5
CHECKED_STEPS = 3


class _Step(nn.Module):
    """New tokens and the cache in, logits and the longer cache out."""

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        self.model, self.context, self.has_encoder = model, context, model.config.is_encoder_decoder

    def forward(self, ids: Tensor, mask: Tensor, kept: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        own, cross = DynamicCache(), DynamicCache()
        past = rest[1:] if self.has_encoder else rest
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
            own.update(keys, values, layer)
            own.layers[layer].keys, own.layers[layer].values = keys, values
        if self.has_encoder:
            inputs, cache = {"attention_mask": mask, DECODER_IDS: rest[0]}, EncoderDecoderCache(own, cross)
        else:
            inputs, cache = self._causal(ids, mask), own
        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, states: states[0].index_select(1, kept)):
            logits = self.model(input_ids=ids, **inputs, **{cache_keyword(self.model): cache}, use_cache=True).logits
        return logits, *(part for layer in (*own.layers, *cross.layers) for part in (layer.keys, layer.values))

    def _causal(self, ids: Tensor, mask: Tensor) -> dict[str, Tensor]:
        """The mask that attention adds, since the way in which transformers makes one cannot be traced."""
        places = torch.arange(mask.shape[1])
        new = places[mask.shape[1] - ids.shape[1] :]
        hidden = (places > new[:, None]) | (mask[:, None, None, :] == 0)
        positions = (mask.cumsum(1) - 1).clamp(0, self.context - 1).index_select(1, new)
        return {"attention_mask": hidden.float() * torch.finfo(torch.float32).min, "position_ids": positions}


def write_graphs(source: TorchPredictor, _validation: None, staging: Path) -> dict[str, Any]:
    drafts = staging / "drafts"
    for folder in (drafts, staging / ONNX_FOLDER):
        folder.mkdir()
    with converting(source.model), torch.no_grad():
        fp32 = save_draft(_traced(_Step(source.model, source.decoder.settings["context"]).eval(), drafts), drafts)
    for target in (FP32_FILE, INT8_FILE):
        graph = ir.load(fp32)
        if target == INT8_FILE:
            head = source.model.get_output_embeddings()
            quantize_blocks(graph, head.weight.shape, outlying_features(_read_by(head, source)))
            graph = ir.load(save_draft(graph, drafts))
        if source.model.config.is_encoder_decoder:
            _cache_the_encoder(graph)
        publish_graph(save_draft(graph, drafts), staging / target)
    return {}


def _read_by(head: nn.Module, source: TorchPredictor) -> Any:
    """A row of states for each token of the built-in texts."""
    ids, read = source.processor(" ".join(SAMPLE_TEXTS))["input_ids"][: source.decoder.settings["max_length"]], []
    with head.register_forward_pre_hook(lambda _, states: read.append(states[0][0].numpy())):
        _plain_logits(source.model, ids[: len(ids) // 2], ids[len(ids) // 2 :])
    return read[0]


def _traced(step: _Step, folder: Path) -> ir.Model:
    def inputs(new: int, earlier: int) -> dict[str, Tensor]:
        tokens, kept = torch.ones(ROWS, new, dtype=torch.long), torch.arange(2)
        mask = torch.ones(ROWS, SOURCE if step.has_encoder else earlier + new, dtype=torch.long)
        mask[0, -1 if step.has_encoder else 0] = 0
        if step.has_encoder:
            return {"input_ids": mask.clone(), "attention_mask": mask, KEPT: kept, DECODER_IDS: tokens}
        return {"input_ids": tokens, "attention_mask": mask, KEPT: kept}

    _, *present = step(*inputs(EARLIER, 0).values())
    past = {f"{PAST}{n}": each for n, each in enumerate(present[: len(present) // (1 + step.has_encoder)])}
    given, outputs = inputs(NEW, EARLIER), [f"{PRESENT}{n}" for n in range(len(present))]
    axes = {name: {0: "batch", 1: f"{name}_length"} for name in (*given, "logits")} | {KEPT: {0: "kept"}}
    axes |= {name: {0: "batch", 2: f"{name}_length"} for name in (*past, *outputs)}
    torch.onnx.export(
        step,
        (*given.values(), *past.values()),
        str(folder / "model.onnx"),
        input_names=[*given, *past],
        output_names=["logits", *outputs],
        dynamic_axes=axes,
        opset_version=OPSET,
        dynamo=False,
    )
    model = ir.load(folder / "model.onnx")
    for value, example in zip(model.graph.outputs[1:], present):  # the tracer loses the sizes of the heads
        value.shape = ir.Shape(["batch", example.shape[1], f"{value.name}_length", example.shape[3]])
    return model


def _cache_the_encoder(model: ir.Model) -> None:
    """The second half of the cache is what the decoder reads of the encoder."""
    _, *present = model.graph.outputs
    encoded = present[len(present) // 2 :]
    earlier = [
        ir.Value(name=str(each.name).replace(PRESENT, PAST), type=each.type, shape=_renamed(each)) for each in encoded
    ]
    model.graph.inputs.extend(earlier)
    encode_once(model, encoded, earlier)


def _renamed(present: Any) -> ir.Shape:
    return ir.Shape([*present.shape[:2], "encoded_length", present.shape[3]])


def verify(folder: Path, source: TorchPredictor) -> None:
    """A padded batch goes through a few cached steps, and each row must get what PyTorch gives it alone."""
    settings = source.decoder.settings
    texts = [*SAMPLE_TEXTS[:2], " ".join(SAMPLE_TEXTS * 3)]
    prompts = [source.processor(text)["input_ids"][: settings["max_length"] - CHECKED_STEPS] for text in texts]
    following = np.array([(prompts[2] * CHECKED_STEPS)[:CHECKED_STEPS]] * len(prompts))
    following[:, :1] = settings["start_ids"][:1] or following[:, :1]
    expected = np.stack([_plain_logits(source.model, *each) for each in zip(prompts, following.tolist())])
    try:
        fp32, int8 = (Predictor(folder, quantized) for quantized in (False, True))
        exact, quantized = (_cached_logits(each, prompts, following) for each in (fp32, int8))
    except DistillError as error:
        raise refusal(source.model, str(error)) from error
    if not agree(exact, expected):
        raise refusal(source.model, f"its logits differ from PyTorch's by {np.abs(exact - expected).max():.2g}")
    if not np.isfinite(quantized).all():
        raise refusal(source.model, "its int8 logits are not finite")


@torch.no_grad()
def _plain_logits(model: Any, prompt: list[int], following: list[int]) -> Any:
    if model.config.is_encoder_decoder:
        return model(input_ids=torch.tensor([prompt]), decoder_input_ids=torch.tensor([following])).logits[0].numpy()
    return model(input_ids=torch.tensor([prompt + following])).logits[0, -len(following) :].numpy()


def _cached_logits(predictor: Predictor, prompts: Sequence[list[int]], following: Any) -> Any:
    feed = predictor.decoder.feeder.feed([Line(each, None, Sampling()) for each in prompts])
    graph = Graph(predictor.session, feed)
    try:
        if not graph.has_encoder:
            graph.step(feed["input_ids"])
        return np.hstack([graph.step(tokens[:, None]) for tokens in following.T])
    except Exception as error:  # ONNX Runtime's errors share no other base class
        raise DistillError(f"ONNX Runtime cannot run it ({first_line(error)})") from error

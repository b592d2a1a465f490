"""One numpy decoder for each task, shared by serving and the metrics. `distillation.json` names it."""

from hf_distill.serving.decoders.answers import AnswerDecoder
from hf_distill.serving.decoders.base import Decoder
from hf_distill.serving.decoders.classes import ClassDecoder, ImageDecoder, LabelsDecoder
from hf_distill.serving.decoders.entities import EntityDecoder
from hf_distill.serving.decoders.masks import MaskDecoder
from hf_distill.serving.decoders.scores import RankDecoder, ScoreDecoder, VectorDecoder
from hf_distill.serving.decoders.texts import TextDecoder, TranslationDecoder

__all__ = ["DECODERS", "Decoder"]

DECODERS: dict[str, type[Decoder]] = {
    "text-classification": ClassDecoder,
    "multi-label": LabelsDecoder,
    "regression": ScoreDecoder,
    "reranking": RankDecoder,
    "token-classification": EntityDecoder,
    "question-answering": AnswerDecoder,
    "embeddings": VectorDecoder,
    "masked-lm": MaskDecoder,
    "image-classification": ImageDecoder,
    "causal-lm": TextDecoder,
    "seq2seq": TranslationDecoder,
}

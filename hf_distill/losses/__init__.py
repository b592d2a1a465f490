"""Loss functions of plain tensors. Each returns one value for each unit and reduces nothing else.

A decorator from `registry` makes a function a loss that the arguments can name.
"""

from hf_distill.losses import attention, features, logits, scores  # noqa: F401
from hf_distill.losses.registry import FEATURE_LOSSES, OUTPUT_LOSSES

__all__ = ["FEATURE_LOSSES", "OUTPUT_LOSSES"]

"""Noticing that a teacher's weights change during training, cheaply enough for every step."""

import torch
from torch import Tensor, nn

SAMPLED_PARAMETERS, SAMPLED_VALUES = 2, 64


class ChangeWatch:
    """Updates through `.data`, as in a moving average, leave the version counters alone; a sample shows those.

    The sample is copied from a GPU without waiting for it, so there such an update is noticed a step or so late.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.parameters = list(model.parameters())
        self.versions = self._versions()
        self.initial = [values.to("cpu", copy=True) for values in self._sample()]
        self.latest = [values.pin_memory() if device.type == "cuda" else values.clone() for values in self.initial]
        self._changed = False

    def changed(self) -> bool:
        if not self._changed:
            for latest, values in zip(self.latest, self._sample()):
                latest.copy_(values, non_blocking=True)
            self._changed = self._versions() != self.versions or not all(map(torch.equal, self.latest, self.initial))
        return self._changed

    def _versions(self) -> list[int]:
        return [value._version for value in self.parameters]

    def _sample(self) -> list[Tensor]:
        return [value.detach().reshape(-1)[:SAMPLED_VALUES] for value in self.parameters[-SAMPLED_PARAMETERS:]]

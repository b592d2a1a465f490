"""Applying our rewrites to an exported graph, each only if the graph still gives the same outputs."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from hf_distill.deploy.graph import save_beside
from hf_distill.deploy.rewrites.attention import fuse_attention
from hf_distill.deploy.rewrites.first_token import keep_first_token
from hf_distill.deploy.rewrites.residuals import sum_residuals
from hf_distill.deploy.verify import agree, graph_outputs
from hf_distill.errors import DistillError

type Rewrite = Callable[[ir.Model], bool]

PORTABLE: dict[str, Rewrite] = {"first_token": keep_first_token}
"""For the fp32 file, which other providers run, each with fusions of its own."""


def for_the_cpu(heads: int) -> dict[str, Rewrite]:
    """For the int8 file. Attention comes first, so that the first token can be followed through it."""
    return {"attention": partial(fuse_attention, heads=heads), **PORTABLE, "residuals": sum_residuals}


class Optimizer:
    def __init__(self, unchanged: Path, feeds: Sequence[Mapping[str, Any]], names: Sequence[str] = ("logits",)) -> None:
        self.unchanged, self.feeds, self.names = unchanged, feeds, names
        self.expected = graph_outputs(unchanged, feeds, names)

    def __call__(self, rewrites: Mapping[str, Rewrite]) -> tuple[Path, list[str]]:
        """The rewritten graph, and the names of the rewrites that it holds."""
        path, kept = self.unchanged, []
        for name, rewrite in rewrites.items():
            model = ir.load(path)
            if rewrite(model) and self._holds(trial := save_beside(model, path)):
                path = trial
                kept.append(name)
        return path, kept

    def _holds(self, trial: Path) -> bool:
        try:
            return all(map(agree, graph_outputs(trial, self.feeds, self.names), self.expected, strict=True))
        except DistillError:
            return False

"""Reading what a model computes on its way, by name: `hidden_states.4`, `query.4` or `module.encoder.conv2`."""

import difflib
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from hf_distill.depths import states_field
from hf_distill.errors import DistillError, listed
from hf_distill.parsing import Feature

HIDDEN, MODULE = "hidden_states", "module"
PROJECTIONS = {
    "query": "query|query_proj|q_lin|q_proj|q",
    "key": "key|key_proj|k_lin|k_proj|k",
    "value": "value|value_proj|v_lin|v_proj|v",
}
FUSED = "Wqkv"


def feature_name(feature: Feature, kind: str = HIDDEN) -> str:
    return f"{MODULE if isinstance(feature, str) else kind}.{feature}"


def is_feature(name: str) -> bool:
    return name.partition(".")[0] in (HIDDEN, MODULE, *PROJECTIONS)


class Capture:
    """Hidden states come with a model's output. All else is recorded by hooks that last for one forward pass."""

    def __init__(self, model: nn.Module, names: Collection[str], role: str) -> None:
        self.role, self.names = role, names
        self.options = {"output_hidden_states": True} if any(name.startswith(HIDDEN) for name in names) else {}
        self.modules = {name: _find(model, name, role) for name in names if not name.startswith(HIDDEN)}
        self.seen: dict[str, Tensor] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as hooks:
            hooks.callback(self.seen.clear)
            for name, (module, third) in self.modules.items():
                hooks.enter_context(module.register_forward_hook(partial(self._record, name, third)))
            yield

    def _record(self, name: str, third: int | None, _module: nn.Module, _inputs: Any, output: Any) -> None:
        while not isinstance(output, Tensor):
            is_packed = isinstance(output, PackedSequence)
            output = pad_packed_sequence(output, batch_first=True)[0] if is_packed else next(iter(_values(output)))
        # A copy, since a ReLU or a residual sum may follow in place. DeBERTa's later calls are for positions.
        feature = output if third is None else output.chunk(len(PROJECTIONS), -1)[third]
        self.seen.setdefault(name, feature.clone())

    def features(self, outputs: Mapping[str, Any]) -> dict[str, Tensor]:
        states = outputs.get(states_field(outputs)) or ()
        found = self.seen | {feature_name(layer): state for layer, state in enumerate(states)}
        if missing := [name for name in self.names if name not in found]:
            raise DistillError(
                f"The {self.role} did not compute {listed(missing)}. Map a layer that it has, or a module that its "
                "`forward` calls."
            )
        return {name: found[name] for name in self.names}


def _values(output: Any) -> Any:
    return output.values() if isinstance(output, Mapping) else output


def _find(model: nn.Module, name: str, role: str) -> tuple[nn.Module, int | None]:
    """The module that computes a feature, and which third of its output that is if it computes all three."""
    kind, _, place = name.partition(".")
    modules = dict(model.named_modules())
    if kind == MODULE:
        if place not in modules:
            close = difflib.get_close_matches(place, modules, n=5) or list(dict(model.named_children()))
            raise DistillError(f"layer_map names {place!r}, but the {role} has no such module. It has {listed(close)}.")
        return modules[place], None
    pattern = re.compile(rf"\D*\.{int(place) - 1}\.\D*\.({PROJECTIONS[kind]}|{FUSED})")
    in_decoder = [each for each in modules if "decoder" in each.split(".")]
    has_two_stacks = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if (found := next(filter(pattern.fullmatch, in_decoder if has_two_stacks else modules), None)) is None:
        raise DistillError(f"The {role} has no {kind} projection in a layer {place}. Use a loss on hidden states.")
    return modules[found], list(PROJECTIONS).index(kind) if found.endswith(FUSED) else None

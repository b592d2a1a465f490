"""A teacher that writes the completions (Kim and Rush 2016, arXiv:1606.07947), each of them once."""

import copy
import json
from collections.abc import Sequence
from typing import Any

import xxhash
from accelerate.utils import gather_object

from hf_distill.arguments import SHARDED
from hf_distill.calling import autocast
from hf_distill.console import say
from hf_distill.errors import DistillError
from hf_distill.exchanges import Exchange
from hf_distill.inference import TorchPredictor
from hf_distill.models import adapter_state, fingerprint
from hf_distill.serving.sequences import Sampling
from hf_distill.teachers.placing import computing_dtype, placed
from hf_distill.teachers.store import NEVER_EVICTED, store_opener

FORMAT_VERSION = 1
PROMPTS_IN_A_BATCH = 64


class Writer:
    _warned = False

    def __init__(self, teacher: TorchPredictor, args: Any) -> None:
        if args.teacher_device == SHARDED:
            raise DistillError("A sharded teacher cannot write completions. Use teacher_dtype in place of sharding.")
        self.teacher, self.args, self.dtype = copy.copy(teacher), args, computing_dtype(args)
        self.sampling = Sampling(args.max_new_tokens, args.sampling_temperature or 0.0, seed=args.seed)
        content = fingerprint(teacher.model) + adapter_state(teacher.model)
        identity = (FORMAT_VERSION, content, self.dtype, self.sampling, teacher.decoder.settings)
        name = NEVER_EVICTED + xxhash.xxh3_128_hexdigest(repr(identity).encode())
        self.store = None if args.teacher_cache == "off" else store_opener(args)(name)

    def complete(self, exchanges: Sequence[Exchange], together: bool) -> list[Exchange]:
        """If all processes call this `together`, with the same exchanges, each writes its share."""
        keys = [xxhash.xxh3_128_digest(json.dumps(each.opening).encode()) for each in exchanges]
        openings = dict(zip(keys, exchanges))
        own = list(openings)[self.args.process_index :: self.args.world_size] if together else list(openings)
        found = self.store.read(own) if self.store else {}
        if missing := [key for key in own if key not in found]:
            found |= self._write({key: openings[key] for key in missing})
        found = dict(gather_object(list(found.items()))) if together else found
        return [each.completed(*json.loads(found[key])) for each, key in zip(exchanges, keys)]

    def _write(self, openings: dict[bytes, Exchange]) -> dict[bytes, bytes]:
        self.teacher.model, device = placed(self.teacher.model, self.args)
        with autocast(device, self.dtype):
            written = self.teacher.write(list(openings.values()), self.sampling, PROMPTS_IN_A_BATCH)
        if not self._warned and (cut := sum(not each.ended for each in written)) > len(written) / 2:
            self._warned = True
            say(f"{cut} of {len(written)} completions were cut at max_new_tokens ({self.sampling.max_new_tokens}).")
        rows = {key: json.dumps(each).encode() for key, each in zip(openings, written)}
        if self.store:
            self.store.write(rows)
        return rows

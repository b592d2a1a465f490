"""The memory that a language model's loss takes, forward and backward: in chunks, and from whole logits.

python -m benchmarks.loss_memory --tokens 4096 --vocabulary 150000
"""

import argparse
import time

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.measuring import in_a_fresh_process, machine, show
from hf_distill.hardware import added_memory
from hf_distill.losses.chunked import TokenLogits
from hf_distill.losses.logits import forward_kl


def measure(chunked: bool, tokens: int, vocabulary: int, width: int) -> tuple[float, float, float]:
    """The loss, its seconds, and the megabytes that it adds to the states and heads. The student's head learns."""
    torch.manual_seed(0)
    states = [torch.randn(1, tokens, width, requires_grad=learns) for learns in (True, False)]
    heads = [(torch.randn(vocabulary, width) / width**0.5).requires_grad_(each.requires_grad) for each in states]

    def logits(side: int) -> TokenLogits:
        scored = torch.ones(1, tokens, dtype=torch.bool)
        return TokenLogits(states[side], scored, lambda rows: functional.linear(rows, heads[side]), vocabulary)

    def in_chunks() -> Tensor:
        return logits(0).map(lambda ours, theirs: forward_kl(ours, theirs, temperature=1.0), logits(1)).mean()

    def plain() -> Tensor:
        ours, theirs = (functional.linear(rows[0], head).log_softmax(-1) for rows, head in zip(states, heads))
        return functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)

    with added_memory() as peak:
        start = time.perf_counter()
        torch.autograd.backward(loss := in_chunks() if chunked else plain())
        seconds = time.perf_counter() - start
    return loss.item(), seconds, peak() / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("tokens", 4096), ("vocabulary", 150_000), ("width", 896)):
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = vars(parser.parse_args()).values()
    found = {name: in_a_fresh_process(measure, name == "In chunks", *sizes) for name in ("Plain", "In chunks")}
    rows = [
        [name, f"{loss:.5f}", f"{seconds:.1f}", f"{size:,.0f}", f"{size / max(found['Plain'][2], 1):.3f}"]
        for name, (loss, seconds, size) in found.items()
    ]
    show(f"Forward KL in fp32 on {machine()}", [["Loss", "Value", "Seconds", "Peak MB", "Share"], *rows])


if __name__ == "__main__":
    main()

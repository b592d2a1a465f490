"""`python -m hf_distill`, which is also how a launcher starts it: `accelerate launch -m hf_distill run ...`."""

from hf_distill.cli import main

main()

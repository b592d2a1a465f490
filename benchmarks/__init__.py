"""Speed and memory beside the peers, as ratios in one run. docs/benchmarks.md has the commands and the figures."""

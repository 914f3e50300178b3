"""What the benchmarks share: the checkpoints, the measuring and the tables."""

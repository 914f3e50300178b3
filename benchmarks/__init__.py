"""Benchmarks on real DeepSpeed checkpoints. Each module here is one: it has ``run(settings) -> list[Target]``."""

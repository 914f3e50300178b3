"""The size of the benchmarks' Llama. Its depth reaches the ranks through the environment."""

import os

VOCABULARY, WIDTH, HIDDEN, LAYERS = 32_000, 1024, 2816, 21
VARIABLE = "SHARDWRIGHT_BENCH_LAYERS"


def layers() -> int:
    return int(os.environ.get(VARIABLE, LAYERS))


def size() -> str:
    """The number of parameters, such as 335M."""
    layer = WIDTH * (4 * WIDTH + 3 * HIDDEN + 2)
    return f"{(WIDTH * (2 * VOCABULARY + 1) + layers() * layer) / 1e6:.0f}M"

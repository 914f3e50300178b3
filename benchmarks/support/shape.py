"""The size of the benchmarks' Llama and Mixtral. The depth reaches the ranks through the environment."""

import os

VOCABULARY, WIDTH, HIDDEN, LAYERS = 32_000, 1024, 2816, 21
MIXTRAL = {"vocab_size": 16_000, "hidden_size": 768, "intermediate_size": 1536, "num_local_experts": 8}
VARIABLE = "SHARDWRIGHT_BENCH_LAYERS"


def layers() -> int:
    return int(os.environ.get(VARIABLE, LAYERS))


def size() -> str:
    """The number of parameters, such as 335M."""
    layer = WIDTH * (4 * WIDTH + 3 * HIDDEN + 2)
    return f"{(WIDTH * (2 * VOCABULARY + 1) + layers() * layer) / 1e6:.0f}M"


def mixtral_layers() -> int:
    """Nine at the default depth, and fewer or more in proportion."""
    return max(9 * layers() // LAYERS, 1)


def mixtral_size() -> str:
    vocabulary, width, hidden, experts = MIXTRAL.values()
    layer = width * (4 * width + experts * (3 * hidden + 1) + 2)
    return f"{(width * (2 * vocabulary + 1) + mixtral_layers() * layer) / 1e6:.0f}M"

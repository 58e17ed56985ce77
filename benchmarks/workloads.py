"""The shapes of the presets of the same names, with the batch that each is timed on."""

from dataclasses import dataclass

CORES = 2
MICRO_BATCHES = 4


@dataclass(frozen=True)
class Workload:
    width: int
    depth: int
    heads: int
    kv_heads: int
    inner: int
    vocabulary: int
    batch: int
    length: int
    warm_up_steps: int
    timed_steps: int


WORKLOADS = {
    "small": Workload(256, 4, 8, 4, 768, 4096, batch=4, length=64, warm_up_steps=3, timed_steps=9),
    "medium": Workload(
        768, 12, 12, 4, 2048, 32000, batch=2, length=256, warm_up_steps=2, timed_steps=3
    ),
    # The model is "small".
    "long": Workload(256, 4, 8, 4, 768, 4096, batch=1, length=8192, warm_up_steps=1, timed_steps=2),
    "llama3-1b": Workload(
        2048, 16, 32, 8, 8192, 128256, batch=8, length=1024, warm_up_steps=3, timed_steps=10
    ),
}

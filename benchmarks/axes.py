"""Times a mixture's step beside `transformers`, and context beside tensor parallelism."""

import statistics
import time
from typing import Any

import torch
import transformers
from runs import Runner
from workloads import WORKLOADS

CORES = 2
EXPERTS = 8
BATCH, LENGTH = 4, 256
LONG = 8192


def time_peer(model: Any, steps: int) -> list[float]:
    """Milliseconds of each step after two that warm up, in one process on both cores."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    times = []
    for _ in range(2 + steps):
        tokens = torch.randint(model.config.vocab_size, (BATCH, LENGTH))
        start = time.perf_counter()
        optimizer.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        times.append(1000 * (time.perf_counter() - start))
    return times[2:]


def time_mixture(runner: Runner, rounds: int) -> tuple[float, float]:
    """Mixtral with the sizes of "small": our step, and that of the peer's faster experts."""
    shape = WORKLOADS["small"]
    config = transformers.MixtralConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.depth,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        num_local_experts=EXPERTS,
    )
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(CORES)
    transformers.MixtralForCausalLM(config).save_pretrained(folder := runner.scratch / "mixture")
    job = ["--model", folder, "--batch", BATCH, "--seq", LENGTH, "--dp-replicate", 2, "--ep", 2]
    ours: list[float] = []
    theirs: dict[str, list[float]] = {"eager": [], "grouped_mm": []}
    for _ in range(rounds):
        ours += [step["step_ms"] for step in runner.ours("small", *job)]
        for kind, times in theirs.items():
            load = transformers.AutoModelForCausalLM.from_pretrained
            times += time_peer(load(folder, experts_implementation=kind).train(), steps=4)
    return statistics.median(ours), min(map(statistics.median, theirs.values()))


def time_long_sequence(runner: Runner, rounds: int) -> tuple[float, float]:
    """The step of "small" on one long sequence: under --cp 2, and under --tp 2."""
    times: dict[str, list[float]] = {"--cp": [], "--tp": []}
    steps = WORKLOADS["small"].warm_up_steps + 1
    for _ in range(rounds):
        for flag, found in times.items():
            job = ["--batch", 1, "--seq", LONG, "--steps", steps, flag, CORES]
            found += [step["step_ms"] for step in runner.ours("small", *job)]
    return statistics.median(times["--cp"]), statistics.median(times["--tp"])

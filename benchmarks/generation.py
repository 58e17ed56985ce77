"""Times generation beside `transformers` and llama.cpp, in fp32 on the same two cores."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from one_process import save_llama
from runs import HERE, Runner, run
from workloads import CORES

# After a prompt of one token, which is how llama-bench times generation.
NEW_TOKENS = 128


def time_ours(runner: Runner, folder: Path, *flags: object) -> float:
    request = ["--model", folder, "--prompt", "A", "--max-tokens", NEW_TOKENS, "--json"]
    line = run([runner.programs / "tessera", "generate", *request, *flags])[0]
    return 1000 / line["tokens_per_s"]


def time_transformers(model: Any) -> float:
    prompt = torch.tensor([[ord("A")]])
    model.generate(prompt, max_new_tokens=2)
    start = time.perf_counter()
    model.generate(prompt, max_new_tokens=NEW_TOKENS)
    return 1000 * (time.perf_counter() - start) / NEW_TOKENS


def time_llama_cpp(program: Path, file: Path) -> float:
    request = ["--n-prompt", 0, "--n-gen", NEW_TOKENS, "--repetitions", 1, "--output", "jsonl"]
    line = run([program, "--model", file, "--threads", CORES, "--n-gpu-layers", 0, *request])[0]
    return 1000 / line["avg_ts"]


def time_generation(runner: Runner, workload: str, rounds: int) -> tuple[dict[str, float], int]:
    """Each program's milliseconds a token, and the bytes of the weights that a token reads."""
    model = save_llama(workload, folder := runner.scratch / workload).eval()
    sides: dict[str, Callable[[], float]] = {
        "Tessera, tp": partial(time_ours, runner, folder, "--tp", CORES, "--threads", 1),
        "Tessera, one": partial(time_ours, runner, folder, "--threads", CORES),
        "transformers": partial(time_transformers, model),
    }
    # It comes from conda-forge, so it is missing where there is no conda tool.
    if (program := runner.peers / "llama-cpp" / "bin" / "llama-bench").exists():
        file = runner.scratch / f"{workload}.gguf"
        runner.with_peers(sys.executable, HERE / "peer_gguf.py", workload, file)
        sides["llama.cpp"] = partial(time_llama_cpp, program, file)
    runs = [{name: side() for name, side in sides.items()} for _ in range(rounds)]
    # A token reads only one row of the embedding.
    weights = sum(weight.nbytes for weight in model.parameters())
    weights -= model.get_input_embeddings().weight.nbytes
    return {name: statistics.median(times[name] for times in runs) for name in sides}, weights

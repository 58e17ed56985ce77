"""Times Tessera and its peers in alternating runs, and prints Markdown tables of the ratios."""

import argparse
import json
import re
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from proposals import time_like, time_unlike
from runs import HERE, MESHES, VARIANTS, Lines, Runner, run
from workloads import WORKLOADS

MODES = ("tp", "fsdp", "replicate")
ROWS = [
    *(("small", mode, "") for mode in (*MODES, "one", "pipeline")),
    *(("small", mode, variant) for variant in ("bf16", "gloo") for mode in MODES),
    ("small", "fsdp", "compile"),
    *(("medium", mode, "") for mode in (*MODES, "one")),
]

# For each workload and mode: our step and the faster peer's.
Times = dict[str, dict[str, tuple[float, float]]]


def print_cells(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_heading(*cells: str) -> None:
    print()
    print_cells(*cells)
    print("|---|" + "--:|" * (len(cells) - 1))


def alternate(sides: list[Callable[[], Lines]], rounds: int) -> tuple[list[float], list[float]]:
    """Each side's median step and peak memory."""
    steps: list[Lines] = [[] for _ in sides]
    for _ in range(rounds):
        for side, found in zip(sides, steps, strict=True):
            found += side()
    times = [statistics.median(step["step_ms"] for step in found) for found in steps]
    return times, [max(step.get("peak_rss_mb", 0) for step in found) for found in steps]


def print_steps(runner: Runner, only: str, rounds: int) -> Times:
    times: Times = {}
    named = {" ".join(row).strip(): row for row in ROWS}
    rows = {name: row for name, row in named.items() if re.search(only, name)}
    if rows:
        print_heading(
            "Step", "Tessera, ms", "PyTorch, ms", "JAX, ms", "Over the faster", "Peak MB a rank"
        )
    for name, (workload, mode, variant) in rows.items():
        our_flags, peer_flags = VARIANTS[variant]
        sides: list[Callable[[], Lines]] = [
            partial(runner.ours, workload, *MESHES[mode], *our_flags),
            partial(runner.peer, workload, mode, *peer_flags, ranks=1 if mode == "one" else 2),
        ]
        if has_jax := mode != "pipeline" and not variant:
            sides.append(partial(runner.jax, workload, mode))
        (ours, *theirs), peaks = alternate(sides, rounds)
        print_cells(
            name,
            f"{ours:.0f}",
            f"{theirs[0]:.0f}",
            f"{theirs[1]:.0f}" if has_jax else "",
            f"{min(theirs) / ours:.2f}x",
            f"{peaks[0]:.0f} / {peaks[1]:.0f}",
        )
        if has_jax:
            times.setdefault(workload, {})[mode] = (ours, min(theirs))
    return times


def print_limits(runner: Runner, times: Times) -> None:
    peak = max(line["tflops"] for line in runner.on_ranks(2, runner.programs / "bench_peak"))
    print_heading(
        f"At {1000 * peak:.1f} GFLOP/s a core",
        "Products alone, ms",
        "Tessera's MFU",
        "Faster peer's MFU",
        "Highest possible speed-up",
    )
    for workload, by_mode in times.items():
        step = runner.ours(workload, *MESHES["tp"], "--peak-tflops", peak)[0]
        least = step["mfu"] * step["step_ms"]
        for mode, (ours, theirs) in by_mode.items():
            print_cells(
                f"{workload} {mode}",
                f"{least:.0f}",
                f"{least / ours:.0%}",
                f"{least / theirs:.0%}",
                f"{theirs / least:.2f}x",
            )


def spread(ratios: list[float]) -> str:
    low, middle, high = statistics.quantiles(ratios)
    return f"{middle:.1%} ({low:.1%} to {high:.1%})"


def print_scaling(runner: Runner, rounds: int) -> None:
    print_heading("One rank", "Time above plain LibTorch")
    for workload, turns in (("small", 50 * rounds), ("medium", 6 * rounds)):
        lines = runner.in_turns(workload, "plain", turns, matmul="blas")
        print_cells(workload, spread([line["one rank"] / line["plain"] - 1 for line in lines]))

    print_heading("Two ranks, medium", "Against one rank alone", "Against one beside another")
    turns_of = {mode: runner.in_turns("medium", mode, 6 * rounds) for mode in (*MODES, "gathered")}
    turns_of["apart"] = [line for lines in turns_of.values() for line in lines]
    for layout, lines in turns_of.items():
        print_cells(
            layout,
            *(
                spread([line[lone] / 2 / line[layout] for line in lines])
                for lone in ("one rank", "side by side")
            ),
        )


def best_of(lines: Lines) -> dict[str, float]:
    return {
        name: min(line[name] for line in lines if name in line) for first in lines for name in first
    }


def print_micro(runner: Runner, rounds: int) -> None:
    # A run takes seconds, and so may fall wholly into a slow spell of the machine.
    runs = [
        (
            best_of(runner.on_ranks(2, runner.programs / "bench_micro")),
            best_of(runner.on_ranks(2, sys.executable, HERE / "peer_micro.py")),
            best_of(runner.open_mpi()),
        )
        for _ in range(2 * rounds + 1)
    ]
    ours, *theirs = (
        {name: statistics.median(each[name] for each in side) for name in side[0]}
        for side in zip(*runs, strict=True)
    )
    print_heading("Operation", "Tessera, us", "PyTorch, us", "Open MPI, us")
    for name in (name for name in ours if not name.startswith("plain")):
        plain = f"plain {name}"
        times = [
            f"{side[name] - side.get(plain, 0):.2f}" if name in side else ""
            for side in (ours, *theirs)
        ]
        print_cells(f"{name}, above the plain op" if plain in ours else name, *times)


def write_config(folder: Path, depth: int, vocabulary: int) -> Path:
    """A model with the blocks of "small"."""
    shape = WORKLOADS["small"]
    config = {
        "vocab_size": vocabulary,
        "hidden_size": shape.width,
        "intermediate_size": shape.inner,
        "num_hidden_layers": depth,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
    }
    (path := folder / "config.json").write_text(json.dumps(config))
    return path


def print_growth(runner: Runner, rounds: int) -> None:
    shape = WORKLOADS["small"]
    deep = write_config(runner.scratch, 10 * shape.depth, shape.vocabulary)
    print_heading("Ten times the", "Time", "Peak memory")
    for mode in ("tp", "fsdp"):
        base = partial(runner.ours, "small", *MESHES[mode], tokens=1 << 20)
        larger = {
            "layers": partial(base, "--model", deep),
            "sequence": partial(base, "--seq", 10 * shape.length),
            "data": partial(base, tokens=10 << 20),
        }
        times, peaks = alternate([base, *larger.values()], rounds)
        for name, time, peak in zip(larger, times[1:], peaks[1:], strict=True):
            print_cells(
                f"{name}, small {mode}", f"{time / times[0]:.1f}x", f"{peak / peaks[0]:.1f}x"
            )


def print_schedules(runner: Runner, rounds: int) -> None:
    # The head is small, so that the stages take equally long and the bubble is all that differs.
    model = write_config(runner.scratch, depth=8, vocabulary=256)
    print_heading("Two stages", "Step, ms", "Gain over 1F1B", "Peak MB a rank")
    for parts in (2, 4):
        job = ["--model", model, "--pp", 2, "--batch", parts, "--micro-batches", parts]
        step = partial(runner.ours, "small", *job, "--seq", 256, vocabulary=256)
        names = ("1f1b", "zero-bubble", "zbv")
        times, peaks = alternate([partial(step, "--schedule", name) for name in names], rounds)
        for name, time, peak in zip(names, times, peaks, strict=True):
            print_cells(
                f"{name}, {parts} micro-batches",
                f"{time:.0f}",
                f"{times[0] / time:.2f}x",
                f"{peak:.0f}",
            )


def print_proposals(runner: Runner, rounds: int) -> None:
    print_heading("Two like cores", "Proposed", "ms", "Fastest", "ms")
    for workload in ("small", "medium"):
        proposed, times = time_like(runner, workload, rounds)
        fastest = min(times, key=times.__getitem__)
        print_cells(
            workload,
            *(cell for each in (proposed, fastest) for cell in (f"`{each}`", f"{times[each]:.0f}")),
        )
    print_heading("One core at half speed", "Predicted, s", "Measured, s")
    for name, predicted, measured in time_unlike(runner):
        print_cells(name, f"{predicted:.2f}", f"{measured:.2f}")


def print_pair(name: str, ours: float, theirs: float) -> None:
    print_cells(name, f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.2f}x")


# These import their modules late, since those bring all of PyTorch into this process.
def print_long(runner: Runner, rounds: int) -> None:
    from axes import time_long_sequence

    print_heading("8,192 tokens", "Tessera, ms", "transformers, ms", "Speed-up")
    ours, theirs = time_long_sequence(runner, rounds)
    for mode, time in ours.items():
        print_pair(f"long {mode}", time, theirs)


def print_generation(runner: Runner, rounds: int) -> None:
    from generation import time_generation

    bandwidth = run([runner.programs / "bench_memory"])[0]["gb_per_s"]
    small, _ = time_generation(runner, "small", rounds)
    medium, weights = time_generation(runner, "medium", rounds)
    least = weights / bandwidth / 1e6
    # The weights of "small" may stay in a cache, so the memory's bandwidth does not bound them.
    print_heading("A token", "small, ms", "medium, ms", f"medium's share of {bandwidth:.1f} GB/s")
    for name, time in medium.items():
        print_cells(name, f"{small[name]:.2f}", f"{time:.1f}", f"{least / time:.0%}")


def print_tuning(runner: Runner, rounds: int) -> None:
    from tuning import time_lora_step

    print_heading("LoRA step", "Tessera, ms", "PEFT, ms", "Speed-up")
    for workload in ("small", "medium"):
        print_pair(workload, *time_lora_step(runner, workload, rounds))


def print_axes(runner: Runner, rounds: int) -> None:
    from axes import time_mixture

    print_heading("Experts", "Tessera, ms", "transformers, ms", "Speed-up")
    print_pair("a mixture under --ep 2", *time_mixture(runner, rounds))


SECTIONS = {
    "long": print_long,
    "generation": print_generation,
    "micro": print_micro,
    "tuning": print_tuning,
    "axes": print_axes,
    "schedules": print_schedules,
    "proposals": print_proposals,
    "growth": print_growth,
    "scaling": print_scaling,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder that holds the built programs")
    parser.add_argument(
        "--only",
        default="",
        help=f"a regular expression for rows of steps, or for {', '.join(SECTIONS)}",
    )
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runner = Runner(options.programs.resolve(), Path(scratch))
        if times := print_steps(runner, options.only, options.rounds):
            print_limits(runner, times)
        for name, print_section in SECTIONS.items():
            if re.search(options.only, name):
                print_section(runner, options.rounds)


if __name__ == "__main__":
    main()

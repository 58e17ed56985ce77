"""Times Tessera and PyTorch in alternating runs, and prints Markdown tables of the ratios."""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy
from workloads import MICRO_BATCHES, WORKLOADS

HERE = Path(__file__).parent
MESHES = {
    "tp": ["--tp", "2"],
    "fsdp": ["--dp-shard", "2"],
    "replicate": ["--dp-replicate", "2"],
    "pipeline": ["--pp", "2", "--micro-batches", str(MICRO_BATCHES)],
    "one rank": [],
}
# For each variant of a row: our flags, and the peer's.
VARIANTS = {
    "": ([], []),
    "bf16": (["--dtype", "bf16"], ["--bf16"]),
    "gloo": (["--backend", "gloo"], []),
    "compile": ([], ["--compile"]),
}
ROWS = [
    *(("small", mode, "") for mode in MESHES),
    *(
        ("small", mode, variant)
        for variant in ("bf16", "gloo")
        for mode in ("tp", "fsdp", "replicate")
    ),
    ("small", "tp", "compile"),
    *(("medium", mode, "") for mode in ("tp", "fsdp", "replicate", "one rank")),
]

Lines = list[dict[str, float]]


def json_lines(text: str) -> Lines:
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def run(command: Sequence[object]) -> Lines:
    done = subprocess.run(
        [str(part) for part in command], capture_output=True, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    return json_lines(done.stdout)


@dataclass
class Bench:
    programs: Path
    scratch: Path

    def on_two_ranks(self, *command: object) -> Lines:
        return run([self.programs / "tessera", "run", "-n", 2, *command])

    def ours(self, workload: str, mode: str, variant: str) -> Lines:
        shape = WORKLOADS[workload]
        data, metrics = self.scratch / "tokens.npy", self.scratch / "metrics.jsonl"
        numpy.save(data, numpy.random.default_rng(0).integers(shape.vocabulary, size=1 << 16))
        metrics.unlink(missing_ok=True)
        flags = {
            "--model": workload,
            "--data": data,
            "--batch": shape.batch,
            "--seq": shape.length,
            "--steps": shape.warm_up_steps + shape.timed_steps,
            "--threads": 1,
            "--metrics": metrics,
        }
        arguments = [part for pair in flags.items() for part in pair]
        run([self.programs / "tessera", "train", *arguments, *MESHES[mode], *VARIANTS[variant][0]])
        return json_lines(metrics.read_text())

    def peer(self, workload: str, mode: str, variant: str) -> Lines:
        shape = WORKLOADS[workload]
        if mode == "one rank":
            steps = shape.warm_up_steps + shape.timed_steps
            return run([self.programs / "bench_plain", workload, shape.batch, shape.length, steps])
        script = HERE / "peer_train.py"
        return self.on_two_ranks(sys.executable, script, workload, mode, *VARIANTS[variant][1])

    def print_row(self, row: tuple[str, str, str], rounds: int) -> None:
        sides: list[Callable[[str, str, str], Lines]] = [self.ours, self.peer]
        steps: list[Lines] = [[], []]
        for _ in range(rounds):
            for side, found in zip(sides, steps, strict=True):
                found += side(*row)[WORKLOADS[row[0]].warm_up_steps :]
        ours, theirs = (statistics.median(step["step_ms"] for step in found) for found in steps)
        peaks = [max(step.get("peak_rss_mb", 0) for step in found) for found in steps]
        memory = f"{peaks[0]:.0f} / {peaks[1]:.0f}" if peaks[1] else ""
        cells = [name_of(row), f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.2f}x", memory]
        print("|", " | ".join(cells), "|", flush=True)

    def print_micro(self) -> None:
        ours, theirs = (
            {name: time for line in lines for name, time in line.items()}
            for lines in (
                self.on_two_ranks(self.programs / "bench_micro"),
                self.on_two_ranks(sys.executable, HERE / "peer_micro.py"),
            )
        )
        print("\n| Operation | Tessera, us | PyTorch, us |\n|---|--:|--:|")
        for name in (name for name in ours if not name.startswith("plain")):
            plain = f"plain {name}"
            times = [
                f"{side[name] - side.get(plain, 0):.2f}" if name in side else ""
                for side in (ours, theirs)
            ]
            print(
                f"| {name}{', above the plain op' if plain in ours else ''} | {' | '.join(times)} |"
            )


def name_of(row: tuple[str, str, str]) -> str:
    return " ".join(row).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder that holds the built programs")
    parser.add_argument("--only", default="", help='a regular expression for rows, or "micro"')
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options.programs.resolve(), Path(scratch))
        print(
            "| Step | Tessera, ms | Peer, ms | Speed-up | Peak MB a rank |\n|---|--:|--:|--:|--:|"
        )
        for row in ROWS:
            if re.search(options.only, name_of(row)):
                bench.print_row(row, options.rounds)
        if re.search(options.only, "micro"):
            bench.print_micro()


if __name__ == "__main__":
    main()

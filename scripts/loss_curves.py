#!/usr/bin/env python
"""Trains one model on six meshes and in bf16, compares the loss curves, and plots them.

The plot needs matplotlib, which environment.yml leaves out.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import numpy.typing as npt
from matplotlib.figure import Figure

Curve = npt.NDArray[np.float64]

JOB = "--steps 300 --batch 8 --seq 64 --lr 1e-3 --warmup 20 --lr-schedule cosine"
REFERENCE = "one process"
# Each run's flags, and how far its loss may be from the reference's at any step, relatively.
RUNS = {
    REFERENCE: ("", 0.0),
    "1x1x2": ("--tp 2", 1e-4),
    "1x1x3": ("--tp 3", 1e-4),
    "1x2x1": ("--dp-shard 2", 1e-4),
    "2x2x1": ("--dp-replicate 2 --dp-shard 2", 1e-4),
    "1x2x2": ("--dp-shard 2 --tp 2", 1e-4),
    "1x2x2 bf16": ("--dp-shard 2 --tp 2 --dtype bf16", 2e-2),
}


def train(tessera: Path, text: Path, flags: str) -> Curve:
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder) / "metrics.jsonl"
        subprocess.run(
            [tessera, "train", "--data", text, "--metrics", metrics, *JOB.split(), *flags.split()],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        return np.array([json.loads(line)["loss"] for line in metrics.read_text().splitlines()])


def distance(curve: Curve, reference: Curve) -> Curve:
    return np.abs(curve / reference - 1)


def plot(curves: dict[str, Curve], path: Path) -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    losses, distances = figure.subplots(1, 2)
    steps = np.arange(len(curves[REFERENCE])) + 1
    losses.plot(steps, curves[REFERENCE], label=REFERENCE, color="0.75", linewidth=4)
    for name, curve in curves.items():
        if name != REFERENCE:
            losses.plot(steps, curve, label=name, linewidth=0.8)
            distances.plot(steps, np.maximum.accumulate(distance(curve, curves[REFERENCE])))
    losses.set(xlabel="step", ylabel="loss")
    losses.legend(title="dp_replicate x dp_shard x tp", ncols=2, frameon=False)
    distances.set(xlabel="step", ylabel="largest relative difference so far", yscale="log")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("plot", type=Path)
    parser.add_argument("--tessera", type=Path, default=Path("build/bin/tessera"))
    arguments = parser.parse_args()
    curves: dict[str, Curve] = {}
    strays = []
    for name, (flags, tolerance) in RUNS.items():
        curve = curves[name] = train(arguments.tessera, arguments.text, flags)
        largest = distance(curve, curves[REFERENCE]).max()
        print(f"{name:12} loss {curve[0]:.4f} to {curve[-1]:.4f}, off by {largest:.1e} at most")
        if not largest <= tolerance:
            strays.append(name)
    plot(curves, arguments.plot)
    if strays:
        sys.exit(f"error: too far from one process: {', '.join(strays)}")


if __name__ == "__main__":
    main()

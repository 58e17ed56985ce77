"""Halves one rank's speed, and times `tessera propose`'s layout against the even split."""

import argparse
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from runs import json_lines, run

JOB = ["--model", "small", "--batch", "12", "--seq", "256"]
# Each rank keeps to a core of its own, so that the busy loop slows rank 1 alone.
ON_OWN_CORE = 'shift "$RANK"; core=$1; shift $((2 - RANK)); exec taskset -c "$core" "$@"'


def median_of(metric: str, command: list[object], scratch: Path) -> float:
    """Over the steps after the first. `command` is `tessera train` and its layout's flags."""
    metrics = scratch / "metrics.jsonl"
    metrics.unlink(missing_ok=True)
    run([*command, *JOB, "--data", __file__, "--steps", 4, "--threads", 1, "--metrics", metrics])
    return statistics.median(step[metric] for step in json_lines(metrics.read_text())[1:])


def step_seconds(program: Path, cores: list[int], flags: list[str], scratch: Path) -> float:
    launch = [program, "run", "-n", 2, "sh", "-c", ON_OWN_CORE, "sh", *cores]
    return median_of("step_ms", [*launch, program, "train", *flags], scratch) / 1e3


def core_speed(program: Path, scratch: Path) -> float:
    """In GFLOP/s, which is the MFU of a device whose peak is one."""
    command = [program, "train", "--micro-batches", 12, "--peak-tflops", 0.001]
    return median_of("mfu", command, scratch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="build/bin/tessera")
    options = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[:2]
    with tempfile.TemporaryDirectory() as folder:
        speed = core_speed(options.program, Path(folder))
        print(f"One core sustains {speed:.0f} GFLOP/s")
        devices = Path(folder, "devices.json")
        listed = [{"speed": speed / share, "memory_gb": 8} for share in (1, 2)]
        devices.write_text(json.dumps({"devices": listed}))
        answer = subprocess.check_output(
            [options.program, "propose", "--devices", devices, *JOB], text=True
        )
        busy = subprocess.Popen(
            ["taskset", "-c", str(cores[1]), sys.executable, "-c", "while 1: 0"]
        )
        try:
            for name, predicted, flags in re.findall(r"(.*), (\S+) s a step:\n(.*)", answer):
                measured = step_seconds(options.program, cores, shlex.split(flags), Path(folder))
                print(f"{name}: predicted {predicted} s, measured {measured:.3f} s with{flags}")
        finally:
            busy.kill()


if __name__ == "__main__":
    main()

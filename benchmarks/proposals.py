"""Times the layouts that `tessera propose` gives, for two like cores and for two unlike ones."""

import json
import os
import re
import shlex
import statistics
import subprocess
import sys
from collections.abc import Iterator

from runs import Runner, json_lines, run
from workloads import CORES, WORKLOADS

UNLIKE_JOB = ["--model", "small", "--batch", "12", "--seq", "256"]
# Each rank keeps to a core of its own, so that the busy loop slows rank 1 alone.
ON_OWN_CORE = 'shift "$RANK"; core=$1; shift $((2 - RANK)); exec taskset -c "$core" "$@"'


def propose(runner: Runner, *flags: object) -> list[tuple[str, float, str]]:
    """The name, the predicted seconds and the flags of each layout that it prints."""
    command = [str(word) for word in (runner.programs / "tessera", "propose", *flags)]
    answer = subprocess.check_output(command, text=True)
    found = re.findall(r"^([\w ]+),.* (\S+) s a step:\n +(.*)", answer, re.MULTILINE)
    return [(name, float(seconds), layout) for name, seconds, layout in found]


def time_like(runner: Runner, workload: str, rounds: int) -> tuple[str, dict[str, float]]:
    """The proposed layout, and the milliseconds of that and of every other kind."""
    shape = WORKLOADS[workload]
    job = ["--model", workload, "--batch", shape.batch, "--seq", shape.length]
    _, _, proposed = propose(runner, "--devices", CORES, "--memory-gb", 8, *job)[0]
    kinds = [f"--{axis} {CORES}" for axis in ("tp", "dp-shard", "dp-replicate", "cp")]
    kinds.append(f"--pp {CORES} --micro-batches {shape.batch}")
    times: dict[str, list[float]] = {layout: [] for layout in (proposed, *kinds)}
    for _ in range(rounds):
        for layout, found in times.items():
            found += [step["step_ms"] for step in runner.ours(workload, *shlex.split(layout))]
    return proposed, {layout: statistics.median(found) for layout, found in times.items()}


def median_of(runner: Runner, metric: str, *command: object) -> float:
    """Over the steps after the first. `command` is `tessera train` and its layout's flags."""
    metrics = runner.scratch / "metrics.jsonl"
    metrics.unlink(missing_ok=True)
    timing = ["--data", __file__, "--steps", 4, "--threads", 1, "--metrics", metrics]
    run([*command, *UNLIKE_JOB, *timing])
    return statistics.median(step[metric] for step in json_lines(metrics.read_text())[1:])


def time_unlike(runner: Runner) -> Iterator[tuple[str, float, float]]:
    """Each printed layout's predicted and measured seconds, while one core has half its speed."""
    program = runner.programs / "tessera"
    cores = sorted(os.sched_getaffinity(0))[:CORES]
    # The MFU of a device whose peak is one GFLOP/s is its speed.
    speed = median_of(runner, "mfu", program, "train", "--micro-batches", 12, "--peak-tflops", 1e-3)
    devices = runner.scratch / "devices.json"
    listed = [{"speed": speed / share, "memory_gb": 8} for share in (1, 2)]
    devices.write_text(json.dumps({"devices": listed}))
    layouts = propose(runner, "--devices", devices, *UNLIKE_JOB)
    launch = [program, "run", "-n", CORES, "sh", "-c", ON_OWN_CORE, "sh", *cores, program, "train"]
    busy = subprocess.Popen(["taskset", "-c", str(cores[1]), sys.executable, "-c", "while 1: 0"])
    try:
        for name, predicted, layout in layouts:
            yield name, predicted, median_of(runner, "step_ms", *launch, *shlex.split(layout)) / 1e3
    finally:
        busy.kill()

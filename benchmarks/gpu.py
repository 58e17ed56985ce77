"""Times a bf16 Llama under FSDP on all GPUs, beside PyTorch, with each side's MFU."""

import argparse
import statistics
import tempfile
from pathlib import Path

from runs import Runner
from workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder that holds the built programs")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--workload", choices=WORKLOADS, default="llama3-1b")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--peak-tflops", default="989", help="of one device; by default an H100's")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runner = Runner(options.programs.resolve(), Path(scratch), options.device)
        flags = [
            "--dp-shard",
            options.ranks,
            "--dtype",
            "bf16",
            "--peak-tflops",
            options.peak_tflops,
        ]
        ours = runner.ours(options.workload, *flags)
        theirs = runner.peer(options.workload, "fsdp", "--bf16", ranks=options.ranks)
    # Both sides do the same work, so MFU times the step's time is the same.
    at_peak = ours[0]["mfu"] * ours[0]["step_ms"]
    for name, steps in (("Tessera", ours), ("PyTorch", theirs)):
        time = statistics.median(step["step_ms"] for step in steps)
        peak = max(step.get("peak_gpu_mb", step["peak_rss_mb"]) for step in steps)
        print(f"{name}: {time:.0f} ms a step, MFU {at_peak / time:.1%}, peak {peak:.0f} MB")


if __name__ == "__main__":
    main()

"""Runs one side of a benchmark, and returns the JSON lines that it prints."""

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy
from workloads import MICRO_BATCHES, WORKLOADS

HERE = Path(__file__).parent
MESHES = {
    "tp": ["--tp", "2"],
    "fsdp": ["--dp-shard", "2"],
    "replicate": ["--dp-replicate", "2"],
    "one": ["--threads", "2"],
    "cp": ["--cp", "2"],
    "pipeline": ["--pp", "2", "--micro-batches", str(MICRO_BATCHES)],
}
# For each variant of a row: our flags, and the peer's.
VARIANTS = {
    "": ([], []),
    "bf16": (["--dtype", "bf16"], ["--bf16"]),
    "gloo": (["--backend", "gloo"], []),
    "compile": ([], ["--compile"]),
}

Lines = list[dict[str, float]]


def json_lines(text: str) -> Lines:
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def run(command: Sequence[object], **variables: str) -> Lines:
    words = [str(part) for part in command]
    done = subprocess.run(
        words, capture_output=True, text=True, check=False, env=os.environ | variables
    )
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr[-2000:]}")
    return json_lines(done.stdout)


@dataclass
class Runner:
    programs: Path
    scratch: Path
    device: str = "cpu"

    @property
    def peers(self) -> Path:
        """Where `make bench` installs the peers that nothing else needs."""
        return self.programs.parent / "peers"

    def with_peers(self, *command: object) -> Lines:
        return run(command, PYTHONPATH=str(self.peers / "python"))

    def on_ranks(self, ranks: int, *command: object, **variables: str) -> Lines:
        return run([self.programs / "tessera", "run", "-n", ranks, *command], **variables)

    def ours(
        self,
        workload: str,
        *flags: object,
        tokens: int = 1 << 16,
        vocabulary: int = 0,
    ) -> Lines:
        """The timed steps of `tessera train`. `flags` override the workload's."""
        shape = WORKLOADS[workload]
        data, metrics = self.scratch / "tokens.npy", self.scratch / "metrics.jsonl"
        ids = numpy.random.default_rng(0).integers(vocabulary or shape.vocabulary, size=tokens)
        numpy.save(data, ids)
        metrics.unlink(missing_ok=True)
        job = {
            "--model": workload,
            "--data": data,
            "--batch": shape.batch,
            "--seq": shape.length,
            "--steps": shape.warm_up_steps + shape.timed_steps,
            "--device": self.device,
            "--threads": 1,
            "--metrics": metrics,
        }
        arguments = [part for pair in job.items() if pair[0] not in flags for part in pair]
        run([self.programs / "tessera", "train", *arguments, *flags])
        return json_lines(metrics.read_text())[shape.warm_up_steps :]

    def in_turns(self, workload: str, layout: str, rounds: int, matmul: str = "") -> Lines:
        """The times of one rank and of the layout, after the rounds that warm up."""
        shape = WORKLOADS[workload]
        job = [layout, workload, shape.batch, shape.length, shape.warm_up_steps + rounds]
        ranks = 1 if layout == "plain" else 2
        lines = self.on_ranks(ranks, self.programs / "bench_scaling", *job, TESSERA_MATMUL=matmul)
        return lines[shape.warm_up_steps :]

    def peer(self, workload: str, mode: str, *flags: str, ranks: int = 2) -> Lines:
        script = [sys.executable, HERE / "peer_train.py", "--device", self.device]
        return self.on_ranks(ranks, *script, workload, mode, *flags)[
            WORKLOADS[workload].warm_up_steps :
        ]

    def jax(self, workload: str, mode: str) -> Lines:
        lines = self.with_peers(sys.executable, HERE / "peer_jax.py", workload, mode)
        return lines[WORKLOADS[workload].warm_up_steps :]

    def open_mpi(self) -> Lines:
        """Nothing, if the build found no Open MPI."""
        program = self.programs / "peer_mpi"
        return run(["mpirun", "--allow-run-as-root", "-n", 2, program]) if program.exists() else []

"""Runs a job in `tessera train` and in plain PyTorch, for tests that compare the two."""

import json
import os
import subprocess
import tempfile
import unittest
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("TESSERA_BIN_DIR", ROOT / "build" / "bin"))
VOCABULARY = 101
TOLERANCE = 1e-4

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise AssertionError(f"{command} gave status {result.returncode}:\n{result.stderr}")
    return result.stdout


def mesh_flags(mesh):
    """From "2x1x4": dp_replicate, dp_shard and tp."""
    replicas, shards, tp = mesh.split("x")
    return ["--dp-replicate", replicas, "--dp-shard", shards, "--tp", tp]


def scrambled(model):
    """Fresh biases are 0 and fresh norms 1, which would hide a mix-up between them."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            centre = parameter if parameter.dim() == 1 else 0
            parameter.copy_(centre + 0.15 * torch.randn(parameter.shape, generator=generator))
    return model


def llama(**changes):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 90,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    return scrambled(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes | changes)))


def gpt2(**changes):
    sizes = {"vocab_size": VOCABULARY, "n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 32}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(**sizes | no_dropout | changes)
    return scrambled(transformers.GPT2LMHeadModel(config))


def load(folder):
    """The folder as `transformers` reads it, which must find every tensor and no other."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, experts_implementation="eager"
    )
    if faults := {kind: list(names) for kind, names in report.items() if names}:
        raise AssertionError(f"{folder}: {faults}")
    return model


def edit_config(folder, remove=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in remove}
    (folder / "config.json").write_text(json.dumps(kept | changes))


@dataclass
class Job:
    data: Path
    steps: int = 3
    batch: int = 4
    length: int = 24
    rate: float = 2e-3
    decay: float = 0.1
    clip: float = 1.0

    def ours(self, model, mesh, *flags):
        """The metrics of each step."""
        with tempfile.TemporaryDirectory() as folder:
            metrics = Path(folder) / "metrics.jsonl"
            run(
                *(BIN / "tessera", "train", "--model", model, "--data", self.data, "--no-shuffle"),
                *("--steps", self.steps, "--batch", self.batch, "--seq", self.length),
                *("--lr", self.rate, "--weight-decay", self.decay, "--clip", self.clip),
                *("--metrics", metrics, "--device", "cpu", *mesh_flags(mesh), *flags),
            )
            return [json.loads(line) for line in metrics.read_text().splitlines()]

    def rows(self, step):
        """The sequences of a step, counted from 0, each with its last target."""
        tokens = torch.from_numpy(np.load(self.data).astype(np.int64))
        sequences = tokens.unfold(0, self.length + 1, self.length)
        return sequences[(torch.arange(self.batch) + step * self.batch) % len(sequences)]

    def loss(self, model, step):
        rows = self.rows(step)
        logits = model(rows[:, :-1].clamp_min(0)).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())

    def theirs(self, model, optimizer=torch.optim.AdamW, rates=None):
        """Trains `model` in this process."""
        betas = {} if optimizer is torch.optim.SGD else {"betas": (0.9, 0.95), "eps": 1e-8}
        optimizer = optimizer(model.parameters(), lr=self.rate, weight_decay=self.decay, **betas)
        model.train()
        metrics = []
        for step in range(self.steps):
            for group in optimizer.param_groups:
                group["lr"] = rates[step] if rates else self.rate
            optimizer.zero_grad()
            loss = self.loss(model, step)
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), self.clip or torch.inf)
            optimizer.step()
            metrics.append({"loss": loss.item(), "grad_norm": norm.item()})
        return metrics


def largest_error(ours, theirs):
    """Relative, over the losses and gradient norms of all steps. It is NaN if any of them is."""
    pairs = list(zip(ours, theirs, strict=True))
    return np.max([abs(a[key] / b[key] - 1) for a, b in pairs for key in ("loss", "grad_norm")])


class ParityTest(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory(prefix="parity ")))
        self.job = Job(self.folder / "tokens.npy")
        np.save(self.job.data, np.random.default_rng(0).integers(VOCABULARY, size=450))

    def save(self, model, name="model", **options):
        model.save_pretrained(self.folder / name, **options)
        return self.folder / name

    def assert_same_steps(self, ours, theirs):
        error = largest_error(ours, theirs)
        self.assertLessEqual(error, TOLERANCE, f"\nours:   {ours}\ntheirs: {theirs}")
        return error

    def assert_trains_alike(self, folder, mesh="1x1x2"):
        """Both sides read the folder. Returns the metrics of `transformers`."""
        theirs = self.job.theirs(load(folder))
        self.assert_same_steps(self.job.ours(folder, mesh), theirs)
        return theirs

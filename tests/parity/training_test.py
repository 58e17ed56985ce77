"""Training steps on every kind of mesh are those of `transformers` in one process."""

import math

import numpy as np
import torch
from harness import ParityTest, llama, load

MESHES = ["1x1x1", "1x1x2", "1x1x4", "1x2x1", "2x1x1", "1x2x2", "2x2x2"]


class Training(ParityTest):
    def test_adamw_steps_match_on_every_mesh_and_backend(self):
        folder = self.save(llama())
        self.job.steps = 6
        theirs = self.job.theirs(load(folder))
        print()
        for backend in ("shm", "gloo"):
            for mesh in MESHES:
                with self.subTest(mesh=mesh, backend=backend):
                    ours = self.job.ours(folder, mesh, "--backend", backend)
                    error = self.assert_same_steps(ours, theirs)
                    print(f"  {mesh} {backend:4}  largest relative error {error:.1e}")

    def test_adam_matches_with_warmup_and_cosine_decay(self):
        folder = self.save(llama())
        self.job.steps = 6
        shares = [0.5, 1] + [(1 + math.cos(math.pi * step / 4)) / 2 for step in range(4)]
        rates = [self.job.rate * share for share in shares]
        flags = ["--optimizer", "adam", "--warmup", 2, "--lr-schedule", "cosine"]
        self.assert_same_steps(
            self.job.ours(folder, "1x2x1", *flags),
            self.job.theirs(load(folder), torch.optim.Adam, rates),
        )

    def test_sgd_matches_with_linear_decay_and_with_or_without_clipping(self):
        folder = self.save(llama())
        self.job.steps = 4
        self.job.rate = 0.2
        for self.job.clip in (0, 0.5):
            with self.subTest(clip=self.job.clip):
                self.assert_same_steps(
                    self.job.ours(folder, "1x1x2", "--optimizer", "sgd", "--lr-schedule", "linear"),
                    self.job.theirs(load(folder), torch.optim.SGD, [0.2, 0.15, 0.1, 0.05]),
                )

    def test_uneven_micro_batches_weigh_every_valid_token_alike(self):
        folder = self.save(llama())
        tokens = np.load(self.job.data)
        tokens[3:72] = tokens[130:144] = -100
        np.save(self.job.data, tokens)
        self.job.batch = 5
        theirs = self.job.theirs(load(folder))
        for mesh in ("2x1x1", "1x2x2"):
            with self.subTest(mesh=mesh):
                self.assert_same_steps(self.job.ours(folder, mesh, "--micro-batches", 3), theirs)

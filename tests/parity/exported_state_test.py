"""The trainer on exports with state, with training-only code, or that do not suit a run."""

import json
from types import SimpleNamespace

import exports
import torch
from harness import BIN, TOLERANCE, VOCABULARY, ParityTest, run
from safetensors.torch import load_file


class Small(torch.nn.Module):
    def __init__(self, between, has_head=True):
        super().__init__()
        self.table = torch.nn.Embedding(VOCABULARY, 16)
        self.between = between
        self.head = torch.nn.Linear(16, VOCABULARY) if has_head else torch.nn.Identity()

    def forward(self, input_ids):
        return self.head(self.between(self.table(input_ids)))


class Centred(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(2, 16))

    def forward(self, hidden):
        if self.training:
            self.mean[1].add_(0.5)
        return hidden - self.mean[1].clone()


class Normed(torch.nn.BatchNorm1d):
    def forward(self, hidden):
        return super().forward(hidden.mT).mT


class Noisy(torch.nn.Module):
    def forward(self, hidden):
        return hidden + torch.randn_like(hidden) if self.training else hidden


class Backwards(torch.nn.Module):
    def forward(self, hidden):
        return hidden + 0.01 * hidden.flip(1)


class WithLogits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return SimpleNamespace(logits=self.model(tokens))


class ExportedState(ParityTest):
    def export(self, model, name="model"):
        exports.Case(model).export(file := self.folder / f"{name}.pt2")
        return file

    def evaluate(self, file):
        flags = ("--model", file, "--data", self.job.data, "--seq", 24, "--device", "cpu")
        return json.loads(run(BIN / "tessera", "eval", *flags, "--json"))["loss"]

    def test_saves_and_evaluations_leave_the_buffers_alone(self):
        evaluating = ["--eval-data", self.job.data, "--eval-every", 1]
        for name, between, flags in (("mean", Centred(), []), ("norm", Normed(16), evaluating)):
            with self.subTest(name):
                model = Small(between)
                out = self.folder / f"{name} trained"
                saving = ["--checkpoint", self.folder / f"{name} saved", "--save-every", 1]
                file = self.export(model, name)
                ours = self.job.ours(file, "1x2x1", "--export", out, *saving, *flags)
                self.assert_same_steps(ours, self.job.theirs(WithLogits(model)))
                trained = load_file(out / "model.safetensors")
                for key, buffer in model.named_buffers():
                    torch.testing.assert_close(trained[key], buffer, rtol=0, atol=TOLERANCE)

    def test_code_that_may_be_only_for_training_is_not_evaluated(self):
        for between, cause in ((Centred(), "writes to between.mean"), (Noisy(), "randn_like")):
            with self.subTest(cause):
                model = Small(between)
                file = self.export(model)
                with self.assertRaisesRegex(AssertionError, f"{cause}.*model.eval"):
                    self.evaluate(file)
                with self.assertRaisesRegex(AssertionError, cause):
                    self.job.ours(file, "1x1x1", "--eval-data", self.job.data)
                self.assertGreater(self.evaluate(self.export(model.eval())), 0)

    def test_a_model_that_does_not_predict_the_next_token_is_refused(self):
        for model, cause in (
            (Small(Backwards()), "is not causal"),
            (Small(torch.nn.Identity(), has_head=False), "16 values for each token.*101 rows"),
        ):
            with self.subTest(cause), self.assertRaisesRegex(AssertionError, cause):
                self.job.ours(self.export(model), "1x1x2")

    def test_a_fixed_batch_is_compared_with_the_last_ones_before_the_first_step(self):
        file = self.folder / "fixed.pt2"
        example = self.job.rows(0)[:, :-1].contiguous()
        torch.export.save(torch.export.export(Small(torch.nn.Identity()), (example,)), file)
        self.job.steps = 10**9
        with self.assertRaisesRegex(AssertionError, "last batch has 3 sequences.*fixes it at 4"):
            self.job.ours(file, "1x1x1", "--eval-data", self.job.data)

    def test_propose_passes_over_the_layouts_that_a_model_refuses(self):
        devices = self.folder / "devices.json"
        speeds = [{"speed": speed, "memory_gb": 1} for speed in (40, 20)]
        devices.write_text(json.dumps({"devices": speeds}))
        job = ("--model", self.export(Small(Normed(16))), "--batch", 8, "--seq", 24)
        printed = run(BIN / "tessera", "propose", "--devices", devices, *job)
        self.assertIn("--dp-", printed)
        self.assertNotIn("micro-batches", printed)

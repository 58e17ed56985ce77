"""Exports of families that Tessera lacks give PyTorch's results, under inferred plans."""

import json

import exports
import numpy as np
import torch
from harness import BIN, TOLERANCE, VOCABULARY, ParityTest, run
from safetensors.torch import load_file

# Megatron's all-reduces, forward and backward: one each way for an attention or an MLP, one forward
# for the embeddings, and one backward for the head and for the keys of a cross attention.
ALL_REDUCES = {"bert": (5, 5), "vit": (4, 4), "t5": (12, 13), "gpt_neox": (5, 5), "opt": (5, 5)}
MODELS = [*ALL_REDUCES, "falcon", "resnet"]


def largest_difference(ours, theirs):
    """Relative to the largest value of the tensor, or to a small share of any gradient's."""
    gradients = [value for name, value in theirs.items() if name.startswith("grad.")]
    floor = 1e-2 * max(gradient.abs().max() for gradient in gradients)
    errors = [
        (value - theirs[name]).abs().max() / theirs[name].abs().max().clamp_min(floor)
        for name, value in ours.items()
    ]
    return torch.stack(errors).max().item()


class Exported(ParityTest):
    def test_losses_and_gradients_match_on_every_mesh(self):
        for name in MODELS:
            case = getattr(exports, name)()
            case.export(self.folder / f"{name}.pt2")
            case.save_results(self.folder / f"{name}.safetensors")
        print()
        for shards, tp in ((1, 1), (1, 2), (1, 3), (2, 2)):
            program = (BIN / "check_exports", tp, self.folder, *MODELS)
            lines = run(BIN / "tessera", "run", "-n", shards * tp, *program).splitlines()
            for name, line in zip(MODELS, lines, strict=True):
                with self.subTest(model=name, dp_shard=shards, tp=tp):
                    self.check_step(name, shards, tp, json.loads(line))

    def check_step(self, name, shards, tp, report):
        ours = load_file(self.folder / f"{name}.ours.safetensors")
        theirs = load_file(self.folder / f"{name}.safetensors")
        self.assertEqual(set(ours), {key for key in theirs if key.startswith(("grad.", "loss"))})
        error = largest_difference(ours, theirs)
        print(f"  {name:8} {shards}x{tp}  error {error:.1e}  weights {report['share']:.3f}")
        self.assertLessEqual(error, TOLERANCE)
        self.assertEqual(report["fallbacks"], [])
        if tp == 2:
            self.assertLess(report["share"], 0.56 / shards, report["plan"])
        if tp > 1 and name in ALL_REDUCES:
            expected = [["all_reduce"] * count for count in ALL_REDUCES[name]]
            self.assertEqual([report["forward"], report["backward"]], expected, report["table"])

    def test_the_trainer_takes_pytorchs_steps_and_exports_a_state_dict(self):
        file = self.folder / "model.pt2"
        case = exports.opt()
        case.export(file)
        # The export has no dropout, and `theirs` would turn it on.
        case.model.train = lambda: case.model
        theirs = self.job.theirs(case.model)
        for mesh, *flags in (["1x1x1"], ["1x2x2", "--recompute", "block", "--micro-batches", 2]):
            with self.subTest(mesh=mesh):
                out = self.folder / mesh
                self.assert_same_steps(self.job.ours(file, mesh, "--export", out, *flags), theirs)
                trained = exports.opt().model
                trained.load_state_dict(load_file(out / "model.safetensors"))
                losses = [self.job.loss(model, 0).item() for model in (trained, case.model)]
                self.assertAlmostEqual(losses[0] / losses[1], 1, delta=TOLERANCE)

    def test_the_examples_of_a_token_folder_do_not_see_each_other(self):
        case = exports.gpt_neox()
        case.export(self.folder / "model.pt2")
        data = self.folder / "examples"
        data.mkdir()
        ids = torch.randint(VOCABULARY, (18,))
        np.save(data / "ids.npy", ids.numpy())
        np.save(data / "targets.npy", np.ones(18, dtype=np.uint8))
        np.save(data / "examples.npy", np.array([5, 1, 0, 11, 2, 0, 18, 3, 0]))
        losses = [
            torch.nn.functional.cross_entropy(
                case.model(example[None, :-1]).logits[0], example[1:], reduction="none"
            )
            for example in ids.split([5, 6, 7])
        ]
        flags = ("--model", self.folder / "model.pt2", "--data", data, "--seq", 16, "--tp", 2)
        ours = json.loads(run(BIN / "tessera", "eval", *flags, "--device", "cpu", "--json"))
        self.assertAlmostEqual(ours["loss"] / torch.cat(losses).mean().item(), 1, delta=TOLERANCE)

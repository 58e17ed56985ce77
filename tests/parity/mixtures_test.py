"""Mixtures of experts, and meshes with --ep and --cp, against `transformers`."""

import json

import torch
import transformers
from families_test import PROMPT, SIZES
from harness import BIN, ParityTest, load, run, scrambled
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

MIXTURES = {
    "mixtral": {"num_local_experts": 5, "sliding_window": 5},
    "qwen3_moe": {
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 11,
        "mlp_only_layers": [1],
    },
    "granitemoe": {"num_local_experts": 3, "residual_multiplier": 0.4, "attention_multiplier": 0.2},
    "deepseek_v3": {
        "num_key_value_heads": 6,
        "q_lora_rank": 10,
        "kv_lora_rank": 9,
        "qk_nope_head_dim": 5,
        "qk_rope_head_dim": 4,
        "v_head_dim": 7,
        "n_routed_experts": 9,
        "n_group": 3,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "n_shared_experts": 2,
        "moe_intermediate_size": 11,
        "first_k_dense_replace": 1,
        "max_position_embeddings": 64,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 16,
            "mscale": 1.0,
            "mscale_all_dim": 0.7,
        },
    },
}
LAYOUTS = {
    "mixtral": ("1x2x1", "--pp", 2, "--micro-batches", 2, "--ep", 2, "--recompute", "block"),
    "qwen3_moe": ("1x1x2", "--cp", 2, "--ep", 4),
    "granitemoe": ("1x4x1", "--ep", 2),
    "deepseek_v3": ("1x1x2", "--cp", 2, "--ep", 2),
}


def mixture(name, **changes):
    config = transformers.AutoConfig.for_model(name, **SIZES | MIXTURES[name] | changes)
    model = scrambled(transformers.AutoModelForCausalLM.from_config(config))
    for key, buffer in model.named_buffers():
        if key.endswith("e_score_correction_bias"):
            buffer.copy_(torch.linspace(0.1, -0.1, len(buffer)))
    return model


class Mixtures(ParityTest):
    def test_each_family_trains_exports_and_generates(self):
        for name, layout in LAYOUTS.items():
            with self.subTest(name):
                folder = self.save(mixture(name), name)
                trained = load(folder)
                prompt = torch.tensor([list(PROMPT.encode())])
                greedy = trained.generate(prompt, max_new_tokens=12, do_sample=False)
                theirs = self.job.theirs(trained)
                exported = self.folder / f"tuned {name}"
                self.assert_same_steps(self.job.ours(folder, *layout, "--export", exported), theirs)
                torch.testing.assert_close(
                    self.job.loss(load(exported), 3), self.job.loss(trained, 3), rtol=1e-4, atol=0
                )
                ours = run(
                    *(BIN / "tessera", "generate", "--model", folder, "--prompt", PROMPT, "--json"),
                    *("--max-tokens", 12, "--device", "cpu", "--tp", 2, "--ep", 2),
                )
                self.assertEqual(json.loads(ours)["ids"], greedy[0, len(PROMPT) :].tolist())

    def test_stacked_files_load_and_a_checkpoint_changes_ep(self):
        plain = {"q_lora_rank": None, "rope_interleave": False}
        for name, changes in (("mixtral", {}), ("deepseek_v3", plain)):
            with self.subTest(name):
                folder = self.save(mixture(name, **changes), name, save_original_format=False)
                self.job.steps = 3
                theirs = self.job.theirs(load(folder))
                saved = ("--checkpoint", self.folder / f"run {name}")
                self.job.steps = 1
                first = self.job.ours(folder, "1x2x1", "--ep", 2, *saved)
                self.job.steps = 3
                self.assert_same_steps(first + self.job.ours(folder, "1x1x2", *saved), theirs)

    def test_the_balancing_loss_is_each_sequences_and_layers(self):
        folder = self.save(mixture("mixtral"))
        model = load(folder)
        rows = self.job.rows(0)
        result = model(rows[:, :-1], output_router_logits=True)
        by_row = [row for layer in result.router_logits for row in layer.chunk(len(rows))]
        balance = sum(load_balancing_loss_func((row,), 5, 2) for row in by_row) / len(by_row)
        error = torch.nn.functional.cross_entropy(
            result.logits.flatten(0, 1), rows[:, 1:].flatten()
        )
        loss = error + 0.5 * balance
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        chosen = [layer.topk(2).indices.flatten().bincount() for layer in result.router_logits]
        loads = torch.stack(chosen) * 5 / (2 * rows[:, 1:].numel())
        self.job.steps = 1
        for layout in (("1x1x1",), ("1x1x1", "--cp", 2, "--pp", 2, "--micro-batches", 3)):
            ours = self.job.ours(folder, *layout, "--router-loss", 0.5)
            self.assert_same_steps(ours, [{"loss": loss.item(), "grad_norm": norm.item()}])
            self.assertAlmostEqual(ours[0]["router_loss"], balance.item(), places=4)
            self.assertAlmostEqual(ours[0]["expert_load_max"], loads.max().item(), places=4)
            self.assertAlmostEqual(ours[0]["expert_load_min"], loads.min().item(), places=4)

    def test_adapters_train_beside_frozen_experts(self):
        import peft

        folder = self.save(mixture("deepseek_v3"))
        merged, adapter = self.folder / "merged", self.folder / "adapter"
        self.job.rate = 2e-2
        flags = ("--lora-rank", 2, "--export", merged, "--export-adapter", adapter)
        ours = self.job.ours(folder, "1x2x2", "--ep", 2, *flags)
        self.assert_same_steps(ours, self.job.ours(folder, "1x1x1", "--lora-rank", 2))
        adapted = peft.PeftModel.from_pretrained(load(folder), adapter)
        torch.testing.assert_close(
            self.job.loss(adapted, 0), self.job.loss(load(merged), 0), rtol=1e-4, atol=0
        )
        self.assertLess(self.job.loss(adapted, 0), ours[0]["loss"] - 0.01)

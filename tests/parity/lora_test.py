"""Adapters go in and out as PEFT's folders, and train as they do in PEFT."""

import peft
import torch
from families_test import family
from harness import ParityTest, gpt2, llama, load


def with_adapters(base, **options):
    torch.manual_seed(2)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=3, **options))
    generator = torch.Generator().manual_seed(2)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.1, generator=generator)
    return model


class Adapters(ParityTest):
    def assert_same_loss(self, ours, theirs):
        torch.testing.assert_close(
            self.job.loss(ours, 3), self.job.loss(theirs, 3), rtol=1e-4, atol=0
        )

    def test_an_adapter_trains_on_and_comes_back_alone_and_merged(self):
        cases = [
            (llama(), {"target_modules": "all-linear", "use_rslora": True}, "1x2x2", []),
            (llama(), {"lora_alpha": 5}, "1x1x2", ["--pp", 2, "--recompute", "block"]),
            (gpt2(), {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}, "1x1x2", []),
            (family("phi3"), {"target_modules": "all-linear"}, "1x1x2", []),
        ]
        for index, (base, options, mesh, flags) in enumerate(cases):
            with self.subTest(index):
                folder = self.save(base, f"base {index}")
                model = with_adapters(load(folder), **options)
                given = self.save(model, f"given {index}")
                adapter, merged = self.folder / f"adapter {index}", self.folder / f"merged {index}"
                outputs = ["--export-adapter", adapter, "--export", merged]
                ours = self.job.ours(folder, mesh, "--adapter", given, *outputs, *flags)
                self.assert_same_steps(ours, self.job.theirs(model))
                self.assert_same_loss(peft.PeftModel.from_pretrained(load(folder), adapter), model)
                self.assert_same_loss(load(merged), model)

    def test_new_adapters_are_the_same_on_any_mesh_and_are_all_that_is_saved(self):
        folder = self.save(llama(hidden_size=256))
        alone = self.job.ours(folder, "1x1x1", "--lora-rank", 2)
        self.job.steps = 2
        saved = ["--checkpoint", self.folder / "run"]
        first = self.job.ours(folder, "1x2x1", "--lora-rank", 2, *saved)
        self.job.steps = 3
        self.assert_same_steps(first + self.job.ours(folder, "1x1x2", *saved)[-1:], alone)
        step = self.folder / "run" / "step-00000003"
        size = sum(file.stat().st_size for file in step.glob("*.safetensors"))
        self.assertLess(size, (folder / "model.safetensors").stat().st_size / 8)

    def test_frozen_weights_that_stay_in_bf16_give_the_steps_of_wide_ones(self):
        model = llama().bfloat16()
        flags = ["--lora-rank", 2, "--dtype", "bf16"]
        narrow = self.job.ours(self.save(model, "narrow"), "1x2x2", *flags)
        self.assert_same_steps(narrow, self.job.ours(self.save(model.float()), "1x2x2", *flags))

    def test_frozen_and_undecayed_parameters_and_the_optimizers_flags_match(self):
        folder = self.save(llama())
        model = load(folder)
        model.model.embed_tokens.requires_grad_(False)
        model.model.layers[0].mlp.requires_grad_(False)

        def optimizer(parameters, **options):
            every = list(parameters)
            groups = [
                {"params": [each for each in every if each.dim() > 1]},
                {"params": [each for each in every if each.dim() == 1], "weight_decay": 0},
            ]
            return torch.optim.AdamW(groups, **options | {"betas": (0.5, 0.7), "eps": 1e-3})

        self.job.decay = 20
        flags = ["--freeze", "embed_tokens", "--freeze", "layers.0.mlp", "--no-decay", "*norm"]
        flags += ["--beta1", 0.5, "--beta2", 0.7, "--eps", 1e-3]
        flags += ["--lr-schedule", "linear", "--min-lr", 5e-4]
        theirs = self.job.theirs(model, optimizer, [2e-3, 1.5e-3, 1e-3])
        self.assert_same_steps(self.job.ours(folder, "1x1x2", "--pp", 2, *flags), theirs)

    def test_an_adapter_of_the_head_comes_with_a_copy_of_it_that_must_be_the_models(self):
        folder = self.save(base := llama())
        model = with_adapters(load(folder), target_modules=["q_proj", "lm_head"])
        given = self.save(model, "given", save_embedding_layers=True)
        ours = self.job.ours(
            folder, "1x1x2", "--adapter", given, "--pp", 2, "--schedule", "zero-bubble"
        )
        self.assert_same_steps(ours, self.job.theirs(model))
        base.lm_head.weight.data[-1, -1] += 1
        with self.assertRaisesRegex(AssertionError, "holds another lm_head.weight"):
            self.job.ours(self.save(base, "other"), "1x1x1", "--adapter", given)

    def test_an_adapter_of_another_kind_is_refused_by_name(self):
        folder = self.save(llama())
        given = self.save(with_adapters(load(folder), use_dora=True), "given")
        with self.assertRaisesRegex(AssertionError, "use_dora"):
            self.job.ours(folder, "1x1x1", "--adapter", given)

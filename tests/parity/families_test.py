"""Each family trains, exports and generates as it does in `transformers`."""

import json

import torch
import transformers
from harness import BIN, ParityTest, edit_config, gpt2, load, mesh_flags, run, scrambled

SIZES = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 35,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
LATE_WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
FAMILIES = {
    "mistral": {"sliding_window": 5, "head_dim": 6},
    "qwen2": LATE_WINDOWS | {"tie_word_embeddings": True},
    "qwen3": LATE_WINDOWS | {"head_dim": 10, "attention_bias": True},
    "gemma3_text": {
        "head_dim": 10,
        "sliding_window": 5,
        "sliding_window_pattern": 2,
        "query_pre_attn_scalar": 7,
        "final_logit_softcapping": 3.0,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "phi3": {
        "sliding_window": 7,
        "max_position_embeddings": 64,
        "original_max_position_embeddings": 20,
        "partial_rotary_factor": 0.5,
        "rope_scaling": {"type": "longrope", "short_factor": [1, 2], "long_factor": [3, 9]},
    },
    "olmo2": {"attention_bias": True},
    "granite": {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.2,
        "logits_scaling": 2.0,
    },
}
PROMPT = "0123456"


def family(name, **changes):
    config = transformers.AutoConfig.for_model(name, **SIZES | FAMILIES[name] | changes)
    return scrambled(transformers.AutoModelForCausalLM.from_config(config))


class Families(ParityTest):
    def assert_generates_alike(self, folder, *flags):
        prompt = torch.tensor([list(PROMPT.encode())])
        theirs = load(folder).generate(prompt, max_new_tokens=12, do_sample=False)
        command = [BIN / "tessera", "generate", "--model", folder, "--prompt", PROMPT, "--json"]
        ours = json.loads(run(*command, "--max-tokens", 12, "--device", "cpu", *flags))
        self.assertEqual(ours["ids"], theirs[0, len(PROMPT) :].tolist())

    def test_each_family_trains_exports_and_generates(self):
        layouts = [("1x2x2",), ("1x1x4",), ("2x1x1", "--pp", 2, "--micro-batches", 2)]
        for index, name in enumerate(FAMILIES):
            with self.subTest(name):
                folder = self.save(family(name), name)
                trained = load(folder)
                theirs = self.job.theirs(trained)
                exported = self.folder / f"tuned {name}"
                self.assert_same_steps(self.job.ours(folder, "1x1x2", "--export", exported), theirs)
                self.assert_same_steps(self.job.ours(folder, *layouts[index % 3]), theirs)
                torch.testing.assert_close(
                    self.job.loss(load(exported), 3), self.job.loss(trained, 3), rtol=1e-4, atol=0
                )
                self.assert_generates_alike(folder, *mesh_flags("1x1x2"))

    def test_gpt2_generates_through_stages(self):
        self.assert_generates_alike(self.save(gpt2(eos_token_id=None)), "--pp", 2)

    def test_gemma_reads_the_keys_of_transformers_4(self):
        folder = self.save(family("gemma3_text"))
        edit_config(
            folder,
            ["rope_parameters", "layer_types", "_sliding_window_pattern"],
            rope_theta=300.0,
            rope_local_base_freq=20.0,
            rope_scaling={"rope_type": "linear", "factor": 2.0},
            sliding_window_pattern=3,
        )
        self.assert_trains_alike(folder, "1x1x1")

    def test_each_activation_without_parameters_matches(self):
        self.job.steps = 1
        for name in sorted(set(transformers.activations.ACT2CLS) - {"prelu", "xielu"}):
            with self.subTest(name):
                self.assert_trains_alike(self.save(gpt2(activation_function=name)), "1x1x1")

    def test_an_export_may_be_narrow_and_in_several_files(self):
        model = family("qwen2")
        self.job.steps = 0
        exported = self.folder / "exported"
        flags = ["--export", exported, "--export-dtype", "bf16", "--export-file-mb", 0.03]
        self.job.ours(self.save(model), "1x1x2", *flags)
        self.assertGreater(len(list(exported.glob("model-*.safetensors"))), 2)
        for name, tensor in load(exported).state_dict().items():
            self.assertTrue(tensor.equal(model.state_dict()[name].bfloat16().float()), name)

"""Hugging Face folders as users have them train as they do in `transformers`."""

import torch
from harness import TOLERANCE, ParityTest, edit_config, gpt2, largest_error, llama, load
from safetensors.torch import load_file, save_file

ORIGINAL = "original_max_position_embeddings"
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 64}
SCALINGS = {
    "linear": {"rope_type": "linear", "factor": 3.0},
    "dynamic": {"rope_type": "dynamic", "factor": 3.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        ORIGINAL: 32,
    },
    "yarn": YARN,
    "yarn untruncated": YARN | {"beta_fast": 8.0, "beta_slow": 2.0, "truncate": False},
    "yarn attention_factor": YARN | {"attention_factor": 1.5},
    "yarn mscale": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5},
}


def edit_weights(folder, change):
    file = folder / "model.safetensors"
    save_file(change(load_file(file)), file, {"format": "pt"})


class LlamaFolders(ParityTest):
    def test_every_rope_scaling_matches_in_both_config_versions(self):
        # Sequences are longer than this, or dynamic scaling would do nothing.
        folder = self.save(llama(max_position_embeddings=16))
        rope_keys = ["rope_parameters", "rope_scaling", "rope_theta"]
        seen = []
        for name, scaling in ({"none": None} | SCALINGS).items():
            with self.subTest(name):
                nested = (scaling or {"rope_type": "default"}) | {"rope_theta": 500.0}
                edit_config(folder, rope_keys, rope_parameters=nested)
                theirs = self.assert_trains_alike(folder, "1x1x1")
                for other in seen:
                    self.assertGreater(largest_error(theirs, other), 10 * TOLERANCE)
                seen.append(theirs)

                edit_config(folder, rope_keys, rope_theta=500, rope_scaling=scaling)
                self.assert_same_steps(self.job.ours(folder, "1x1x1"), theirs)

    def test_an_early_config_takes_the_defaults_of_transformers(self):
        folder = self.save(llama(num_key_value_heads=4))
        later_keys = ["rope_parameters", "num_key_value_heads", "head_dim", "attention_bias"]
        later_keys += ["mlp_bias", "attention_dropout", "tie_word_embeddings", "dtype"]
        edit_config(
            folder, later_keys, torch_dtype="float32", rope_scaling={"type": "linear", "factor": 2}
        )
        table = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
        edit_weights(folder, lambda tensors: tensors | table)
        self.assert_trains_alike(folder)

    def test_biases_a_tied_head_and_nine_wide_heads_match(self):
        model = llama(
            attention_bias=True,
            mlp_bias=True,
            tie_word_embeddings=True,
            hidden_size=36,
            num_attention_heads=9,
            num_key_value_heads=3,
            head_dim=6,
            rms_norm_eps=1e-2,
        )
        self.assert_trains_alike(self.save(model), "1x2x2")

    def test_the_padding_token_gets_no_gradient_from_lookups(self):
        unpadded = self.job.theirs(llama())
        folder = self.save(llama(pad_token_id=self.job.rows(0)[0, 0].item()))
        for mesh in ("1x2x1", "1x1x2"):
            theirs = self.assert_trains_alike(folder, mesh)
        self.assertGreater(largest_error(theirs, unpadded), 10 * TOLERANCE)

    def test_indexed_shards_match(self):
        folder = self.save(llama(), max_shard_size="60KB")
        self.assertGreater(len(list(folder.glob("model-*.safetensors"))), 3)
        self.assert_trains_alike(folder, "1x2x1")

    def test_each_tensor_is_read_in_its_stored_dtype(self):
        dtypes = [torch.bfloat16, torch.float16, torch.float64, torch.float32]
        dtypes += [torch.float8_e4m3fn, torch.float8_e5m2]
        model = llama()
        stored = {
            name: tensor.to(dtypes[index % len(dtypes)])
            for index, (name, tensor) in enumerate(model.state_dict().items())
        }
        folder = self.save(model)
        edit_weights(folder, lambda _: stored)
        edit_config(folder, dtype="bfloat16")
        model.load_state_dict(stored)
        self.assert_same_steps(self.job.ours(folder, "1x1x2"), self.job.theirs(model))


class Gpt2Folders(ParityTest):
    def test_both_namings_match_with_their_mask_buffers(self):
        folder = self.save(gpt2())
        theirs = self.assert_trains_alike(folder, "1x2x2")
        masks = {
            "h.0.attn.bias": torch.ones(1, 1, 32, 32, dtype=torch.bool).tril(),
            "h.0.attn.masked_bias": torch.tensor(-1e4),
        }
        edit_weights(
            folder,
            lambda old: masks | {name.removeprefix("transformer."): old[name] for name in old},
        )
        self.assert_same_steps(self.job.ours(folder, "1x1x2"), theirs)

    def test_each_option_of_the_config_matches(self):
        for changes in (
            {"activation_function": "gelu", "n_inner": 50, "scale_attn_by_inverse_layer_idx": True},
            {"activation_function": "relu", "tie_word_embeddings": False},
            {"scale_attn_weights": False, "layer_norm_epsilon": 1e-2},
        ):
            with self.subTest(**changes):
                self.assert_trains_alike(self.save(gpt2(**changes)), "1x1x1")


class Dropout(ParityTest):
    def test_it_is_off_in_evaluation_and_the_same_on_any_mesh_in_training(self):
        """No two libraries draw the same masks, so only evaluation can equal `transformers`."""
        self.job.rate = 0
        evaluation = ["--eval-data", self.job.data, "--eval-batches", 1]
        for name, model in {
            "llama": llama(attention_dropout=0.5),
            "gpt2": gpt2(resid_pdrop=0.3, embd_pdrop=0.3, attn_pdrop=0.3),
        }.items():
            with self.subTest(name):
                folder = self.save(model, name)
                undropped = self.job.loss(load(folder).eval(), 0).item()
                alone = self.job.ours(folder, "1x1x1")
                ours = self.job.ours(folder, "1x2x2", "--micro-batches", 2, *evaluation)
                self.assert_same_steps(ours, alone)
                self.assertLess(abs(ours[-1]["eval_loss"] / undropped - 1), TOLERANCE)
                self.assertGreater(abs(ours[0]["loss"] / undropped - 1), 10 * TOLERANCE)

"""`transformers` has no Motif, so its oracle is the version in motif.py."""

import json

import torch
from harness import VOCABULARY, ParityTest
from motif import Motif, poly_norm
from safetensors.torch import load_file, save_file

CONFIG = {
    "model_type": "Motif",
    "hidden_act": "poly_norm",
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 45,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "head_dim": 6,
    "rope_theta": 500.0,
    "rms_norm_eps": 1e-3,
    "attn_rms_norm_eps": 1e-2,
    "tie_word_embeddings": True,
}


class MotifFormulas(ParityTest):
    def test_the_oracle_gives_a_known_poly_norm(self):
        result = poly_norm(torch.tensor([1, 2, -3, 0.5]), [0.5, 0.3, 0.2], 0.1)
        expected = torch.tensor([0.3020, 0.8382, -0.6308, 0.1726])
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-4)

    def test_steps_and_every_updated_weight_match(self):
        # Plain SGD, since Adam would hide a gradient that is off by a factor.
        self.job.rate = 0.1
        grouped = CONFIG | {"num_key_value_heads": 4, "tie_word_embeddings": False}
        for config, mesh in ((CONFIG, "1x1x1"), (grouped, "1x2x2"), (grouped, "1x1x3")):
            with self.subTest(mesh=mesh):
                model = Motif(config)
                (self.folder / "config.json").write_text(json.dumps(config))
                save_file(model.tensors, self.folder / "model.safetensors")
                exported = self.folder / mesh
                ours = self.job.ours(self.folder, mesh, "--optimizer", "sgd", "--export", exported)
                self.assert_same_steps(ours, self.job.theirs(model, torch.optim.SGD))
                torch.testing.assert_close(
                    load_file(exported / "model.safetensors"),
                    {name: tensor.detach().float() for name, tensor in model.tensors.items()},
                    rtol=0,
                    atol=1e-6,
                )

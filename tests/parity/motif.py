"""Motif from its formulas: one head at a time, in float64, sharing nothing with the C++ model."""

import math
from types import SimpleNamespace

import torch


def normalized(values, epsilon):
    return values / (values.square().mean(-1, keepdim=True) + epsilon).sqrt()


def poly_norm(values, weight, bias):
    terms = (weight[3 - power] * normalized(values**power, 1e-6) for power in (3, 2, 1))
    return sum(terms) + bias


def rotated(head, theta):
    """Channels i and i + size / 2 are one complex number, which turns with the position."""
    length, size = head.shape[-2:]
    frequencies = theta ** (-2 * torch.arange(size // 2, dtype=torch.float64) / size)
    angles = torch.arange(length)[:, None] * frequencies
    turned = torch.complex(*head.chunk(2, -1)) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], -1)


def attention_weights(query, key, theta):
    length, size = query.shape[-2:]
    logits = rotated(query, theta) @ rotated(key, theta).mT / math.sqrt(size)
    return (logits + torch.full((length, length), -math.inf).triu(1)).softmax(-1)


class Motif(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config = SimpleNamespace(**config)
        width, inner, size = config.hidden_size, config.intermediate_size, config.head_dim
        block = {
            "input_layernorm.weight": [width],
            "post_attention_layernorm.weight": [width],
            "self_attn.q_proj.weight": [config.num_attention_heads * size, width],
            "self_attn.k_proj.weight": [config.num_key_value_heads * size, width],
            "self_attn.v_proj.weight": [config.num_key_value_heads * size, width],
            "self_attn.o_proj.weight": [width, config.num_attention_heads * size],
            "self_attn.subln.weight": [2 * size],
            "mlp.gate_proj.weight": [inner, width],
            "mlp.up_proj.weight": [inner, width],
            "mlp.down_proj.weight": [width, inner],
            "mlp.act_fn.weight": [3],
            "mlp.act_fn.bias": [1],
        } | {f"self_attn.lambda_{name}": [size] for name in ("q1", "k1", "q2", "k2")}
        shapes = {"model.embed_tokens.weight": [config.vocab_size, width]}
        shapes["model.norm.weight"] = [width]
        if not config.tie_word_embeddings:
            shapes["lm_head.weight"] = [config.vocab_size, width]
        for layer in range(config.num_hidden_layers):
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}

        generator = torch.Generator().manual_seed(0)
        self.tensors = {}
        for name, shape in shapes.items():
            centre = 1 if name.endswith(("norm.weight", "subln.weight")) else 0
            values = centre + 0.2 * torch.randn(shape, generator=generator)
            self.tensors[name] = torch.nn.Parameter(values.double())
        self.registered = torch.nn.ParameterList(self.tensors.values())

    def under(self, prefix):
        named = self.tensors.items()
        return {name.removeprefix(prefix): own for name, own in named if name.startswith(prefix)}

    def attention(self, hidden, layer):
        config = self.config
        own = self.under(f"model.layers.{layer}.self_attn.")
        queries, keys, values = (
            (hidden @ own[f"{name}_proj.weight"].T).split(config.head_dim, -1) for name in "qkv"
        )
        initial = 0.8 - 0.6 * math.exp(-0.3 * (layer - 1))
        share = (
            (own["lambda_q1"] @ own["lambda_k1"]).exp()
            - (own["lambda_q2"] @ own["lambda_k2"]).exp()
            + initial
        )
        outputs = []
        for pair in range(len(queries) // 2):
            group = pair * len(keys) // len(queries)
            signal = attention_weights(queries[2 * pair], keys[2 * group], config.rope_theta)
            noise = attention_weights(queries[2 * pair + 1], keys[2 * group + 1], config.rope_theta)
            mixed = (signal - share * noise) @ torch.cat(values[2 * group : 2 * group + 2], -1)
            mixed = normalized(mixed, config.attn_rms_norm_eps) * own["subln.weight"]
            outputs.append((1 - initial) * mixed)
        return torch.cat(outputs, -1) @ own["o_proj.weight"].T

    def mlp(self, hidden, layer):
        own = self.under(f"model.layers.{layer}.mlp.")
        gate = hidden @ own["gate_proj.weight"].T
        gate = poly_norm(gate, own["act_fn.weight"], own["act_fn.bias"])
        return (gate * (hidden @ own["up_proj.weight"].T)) @ own["down_proj.weight"].T

    def norm(self, hidden, name):
        return normalized(hidden, self.config.rms_norm_eps) * self.tensors[f"model.{name}.weight"]

    def forward(self, tokens):
        table = self.tensors["model.embed_tokens.weight"]
        hidden = table[tokens]
        for layer in range(self.config.num_hidden_layers):
            normed = self.norm(hidden, f"layers.{layer}.input_layernorm")
            hidden = hidden + self.attention(normed, layer)
            normed = self.norm(hidden, f"layers.{layer}.post_attention_layernorm")
            hidden = hidden + self.mlp(normed, layer)
        head = self.tensors.get("lm_head.weight", table)
        return SimpleNamespace(logits=self.norm(hidden, "norm") @ head.T)

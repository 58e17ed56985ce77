"""Small models of `transformers`, exported with the results that PyTorch gives for them."""

from dataclasses import dataclass

import torch
import transformers
from harness import VOCABULARY, scrambled
from safetensors.torch import save_file
from torch.export import Dim

BATCH = Dim("batch", max=64)
LENGTH = Dim("length", max=32)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 32,
}


def tokens(batch, length):
    return torch.randint(3, VOCABULARY, (batch, length))


def padded_tokens(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, -2:] = 0
    return {"input_ids": tokens(batch, length), "attention_mask": mask}


@dataclass
class Case:
    model: torch.nn.Module
    inputs: object = lambda batch, length: {"input_ids": tokens(batch, length)}

    def export(self, path):
        torch.manual_seed(0)
        example = self.inputs(2, 7)
        shapes = {
            name: {0: BATCH} if value.is_floating_point() else {0: BATCH, 1: LENGTH}
            for name, value in example.items()
        }
        if "decoder_input_ids" in shapes:
            shapes["decoder_input_ids"][1] = Dim("answer", max=32)
        torch.export.save(torch.export.export(self.model, (), example, dynamic_shapes=shapes), path)

    def save_results(self, path):
        """At other sizes than those of the export: the inputs, the loss and the gradients."""
        torch.manual_seed(1)
        inputs = self.inputs(4, 10)
        logits = self.model(**inputs)[0]
        targets = torch.randint(logits.size(-1), logits.shape[:-1])
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, -2), targets.flatten())
        self.model.zero_grad()
        loss.backward()
        results = {f"input.{name}": value for name, value in inputs.items()}
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None:
                results[f"grad.{name}"] = parameter.grad.contiguous()
        save_file(results | {"targets": targets, "loss": loss.detach()}, path)


def build(name, **config):
    """In eval mode, since dropout would draw other values here than in Tessera."""
    kind = getattr(transformers, name)
    return scrambled(kind(kind.config_class(**config, use_cache=False))).eval()


def bert():
    return Case(build("BertForMaskedLM", **SIZES), padded_tokens)


def vit():
    model = build("ViTForImageClassification", **SIZES, image_size=16, patch_size=4, num_labels=10)
    return Case(model, lambda batch, _: {"pixel_values": torch.randn(batch, 3, 16, 16)})


def t5():
    sizes = {"d_model": 96, "d_kv": 16, "d_ff": 384, "num_layers": 2, "num_heads": 6}
    return Case(
        build("T5ForConditionalGeneration", vocab_size=VOCABULARY, **sizes),
        lambda batch, length: (
            padded_tokens(batch, length) | {"decoder_input_ids": tokens(batch, length - 2)}
        ),
    )


def gpt_neox():
    return Case(build("GPTNeoXForCausalLM", **SIZES))


def opt():
    return Case(build("OPTForCausalLM", **SIZES, ffn_dim=384, word_embed_proj_dim=96))


def falcon():
    """Its heads share one key, and it makes its mask with `torch.vmap`."""
    sizes = {"hidden_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6}
    return Case(build("FalconForCausalLM", vocab_size=VOCABULARY, **sizes))


def resnet():
    """In training mode, so that its batch norms take statistics."""
    sizes = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 2], "num_labels": 10}
    model = build("ResNetForImageClassification", **sizes).train()
    return Case(model, lambda batch, _: {"pixel_values": torch.randn(batch, 3, 32, 32)})

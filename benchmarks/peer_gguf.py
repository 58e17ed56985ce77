"""Writes a workload's Llama for llama.cpp, with random weights in fp32 and no tokenizer."""

import argparse
from pathlib import Path

import gguf
import numpy
from workloads import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    shape = WORKLOADS[options.workload]
    writer = gguf.GGUFWriter(options.file, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.vocabulary)
    writer.add_context_length(2048)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner)
    writer.add_block_count(shape.depth)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)

    width, kv_width = shape.width, shape.width // shape.heads * shape.kv_heads
    of_block: dict[str, tuple[int, ...]] = {
        "attn_norm": (width,),
        "attn_q": (width, width),
        "attn_k": (kv_width, width),
        "attn_v": (kv_width, width),
        "attn_output": (width, width),
        "ffn_norm": (width,),
        "ffn_gate": (shape.inner, width),
        "ffn_up": (shape.inner, width),
        "ffn_down": (width, shape.inner),
    }
    tensors = {
        "token_embd": (shape.vocabulary, width),
        **{f"blk.{at}.{name}": of_block[name] for at in range(shape.depth) for name in of_block},
        "output_norm": (width,),
        "output": (shape.vocabulary, width),
    }
    random = numpy.random.default_rng(0)
    for name, sizes in tensors.items():
        noise = 0.02 * random.standard_normal(sizes, numpy.float32)
        writer.add_tensor(f"{name}.weight", noise + 1 if len(sizes) == 1 else noise)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()

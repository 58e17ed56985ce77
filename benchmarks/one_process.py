"""`transformers` as a peer: one process, with a thread on each core."""

import time
from pathlib import Path
from typing import Any

import torch
import transformers
from workloads import CORES, WORKLOADS, Workload


def sizes_of(shape: Workload) -> dict[str, Any]:
    return {
        "vocab_size": shape.vocabulary,
        "hidden_size": shape.width,
        "intermediate_size": shape.inner,
        "num_hidden_layers": shape.depth,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
    }


def save(model: Any, folder: Path) -> Any:
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(CORES)
    model.save_pretrained(folder)
    return model


def save_llama(workload: str, folder: Path) -> Any:
    shape = WORKLOADS[workload]
    config = transformers.LlamaConfig(
        **sizes_of(shape), max_position_embeddings=max(shape.length, 2048), eos_token_id=None
    )
    return save(transformers.LlamaForCausalLM(config), folder)


def time_steps(model: Any, shape: Workload) -> list[float]:
    """The milliseconds of each step after those that warm up."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)
    times = []
    for _ in range(shape.warm_up_steps + shape.timed_steps):
        tokens = torch.randint(shape.vocabulary, (shape.batch, shape.length))
        start = time.perf_counter()
        optimizer.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        times.append(1000 * (time.perf_counter() - start))
    return times[shape.warm_up_steps :]

"""Times a LoRA step beside PEFT, and generation beside `transformers`, on the same two cores."""

import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from runs import Runner, run
from workloads import WORKLOADS

CORES = 2
LORA_RANK = 8
PROMPT = "A prompt of thirty-two letters. "
NEW_TOKENS = 48


def save_model(workload: str, folder: Path) -> Any:
    shape = WORKLOADS[workload]
    config = transformers.LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.depth,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        eos_token_id=None,
    )
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(CORES)
    model = transformers.LlamaForCausalLM(config)
    model.save_pretrained(folder)
    return model


def time_generation(runner: Runner, model: Any, folder: Path) -> tuple[float, float]:
    """Milliseconds a token, the prompt's pass included: ours, and the peer's."""
    flags = ["--prompt", PROMPT, "--max-tokens", NEW_TOKENS, "--tp", CORES, "--json"]
    ours = run([runner.programs / "tessera", "generate", "--model", folder, *flags])[0]
    start = time.perf_counter()
    model.generate(torch.tensor([list(PROMPT.encode())]), max_new_tokens=NEW_TOKENS)
    return 1000 / ours["tokens_per_s"], 1000 * (time.perf_counter() - start) / NEW_TOKENS


def time_lora_step(runner: Runner, workload: str, model: Any, folder: Path) -> tuple[float, float]:
    """Milliseconds a step, with adapters on every Linear of the blocks: ours, and the peer's."""
    shape = WORKLOADS[workload]
    ours = runner.ours(workload, "--model", folder, "--lora-rank", LORA_RANK, "--tp", CORES)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)
    tokens = torch.randint(shape.vocabulary, (shape.batch, shape.length))
    theirs = []
    for _ in range(shape.warm_up_steps + shape.timed_steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        theirs.append(1000 * (time.perf_counter() - start))
    return (
        statistics.median(step["step_ms"] for step in ours),
        statistics.median(theirs[shape.warm_up_steps :]),
    )


def time_tuning(runner: Runner, workload: str, rounds: int) -> dict[str, list[float]]:
    """The medians of alternating runs: ours, and the peer's."""
    import peft

    folder = runner.scratch / workload
    model = save_model(workload, folder)
    times = {"token": [time_generation(runner, model, folder) for _ in range(rounds)]}
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=LORA_RANK, target_modules="all-linear"))
    times["LoRA step"] = [time_lora_step(runner, workload, adapted, folder) for _ in range(rounds)]
    return {
        name: [statistics.median(side) for side in zip(*pairs, strict=True)]
        for name, pairs in times.items()
    }

"""Times a LoRA step beside PEFT, on the same two cores."""

import statistics

import peft
from one_process import save_llama, time_steps
from runs import Runner
from workloads import CORES, WORKLOADS

LORA_RANK = 8


def time_lora_step(runner: Runner, workload: str, rounds: int) -> tuple[float, float]:
    """Milliseconds a step, with adapters on every Linear of the blocks: ours, and the peer's."""
    model = save_llama(workload, folder := runner.scratch / workload)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=LORA_RANK, target_modules="all-linear"))
    job = ["--model", folder, "--lora-rank", LORA_RANK, "--tp", CORES]
    ours: list[float] = []
    theirs: list[float] = []
    for _ in range(rounds):
        ours += [step["step_ms"] for step in runner.ours(workload, *job)]
        theirs += time_steps(adapted, WORKLOADS[workload])
    return statistics.median(ours), statistics.median(theirs)

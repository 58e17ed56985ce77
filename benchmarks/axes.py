"""Times the step of a mixture, and of a long sequence, beside `transformers`."""

import statistics
from dataclasses import replace

import transformers
from one_process import save, save_llama, sizes_of, time_steps
from runs import MESHES, Runner
from workloads import CORES, WORKLOADS

EXPERTS = 8


def time_mixture(runner: Runner, rounds: int) -> tuple[float, float]:
    """Mixtral with the sizes of "small": our step, and that of the peer's faster experts."""
    shape = replace(WORKLOADS["small"], length=256, warm_up_steps=2, timed_steps=4)
    config = transformers.MixtralConfig(**sizes_of(shape), num_local_experts=EXPERTS)
    save(transformers.MixtralForCausalLM(config), folder := runner.scratch / "mixture")
    job = ["--model", folder, "--seq", shape.length, "--dp-replicate", CORES, "--ep", CORES]
    ours: list[float] = []
    theirs: dict[str, list[float]] = {"eager": [], "grouped_mm": []}
    for _ in range(rounds):
        ours += [step["step_ms"] for step in runner.ours("small", *job)]
        for kind, times in theirs.items():
            load = transformers.AutoModelForCausalLM.from_pretrained
            times += time_steps(load(folder, experts_implementation=kind).train(), shape)
    return statistics.median(ours), min(map(statistics.median, theirs.values()))


def time_long_sequence(runner: Runner, rounds: int) -> tuple[dict[str, float], float]:
    """The step of "long": ours in each mode, and the peer's."""
    model = save_llama("long", folder := runner.scratch / "long")
    ours: dict[str, list[float]] = {"tp": [], "cp": [], "one": []}
    theirs: list[float] = []
    for _ in range(rounds):
        for mode, times in ours.items():
            steps = runner.ours("long", "--model", folder, *MESHES[mode])
            times += [step["step_ms"] for step in steps]
        theirs += time_steps(model, WORKLOADS["long"])
    return {mode: statistics.median(ours[mode]) for mode in ours}, statistics.median(theirs)

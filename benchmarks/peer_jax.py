"""Trains the benchmarks' Llama in JAX, and prints a JSON line for each step.

The whole step is one compiled program. One process drives a CPU device for each rank, and XLA
derives the collectives from the layouts of the weights and the batch.
"""

import argparse
import json
import time
from functools import partial
from typing import Any

import jax
import numpy
from jax import numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from workloads import CORES, WORKLOADS, Workload

# An array, or lists and dicts of them.
Tree = Any

AXIS = "ranks"
NORM_EPSILON = 1e-5
RATE, BETA1, BETA2, ADAM_EPSILON = 1e-3, 0.9, 0.95, 1e-8


def initial_weights(shape: Workload, mode: str, mesh: Mesh) -> Tree:
    random = numpy.random.default_rng(0)

    def placed(values: Any, tp_dim: int | None) -> Tree:
        dim = {"tp": tp_dim, "fsdp": 0}.get(mode)
        layout = PartitionSpec() if dim is None else PartitionSpec(*[None] * dim, AXIS)
        return jax.device_put(values, NamedSharding(mesh, layout))

    def matrix(inputs: int, outputs: int, tp_dim: int) -> Tree:
        return placed(0.02 * random.standard_normal((inputs, outputs), numpy.float32), tp_dim)

    def gains() -> Tree:
        return placed(numpy.ones(shape.width, numpy.float32), None)

    kv_width = shape.width // shape.heads * shape.kv_heads
    blocks = [
        {
            "attention_norm": gains(),
            "query": matrix(shape.width, shape.width, tp_dim=1),
            "key": matrix(shape.width, kv_width, tp_dim=1),
            "value": matrix(shape.width, kv_width, tp_dim=1),
            "output": matrix(shape.width, shape.width, tp_dim=0),
            "mlp_norm": gains(),
            "gate": matrix(shape.width, shape.inner, tp_dim=1),
            "up": matrix(shape.width, shape.inner, tp_dim=1),
            "down": matrix(shape.inner, shape.width, tp_dim=0),
        }
        for _ in range(shape.depth)
    ]
    return {
        "embedding": matrix(shape.vocabulary, shape.width, tp_dim=0),
        "blocks": blocks,
        "norm": gains(),
        "head": matrix(shape.width, shape.vocabulary, tp_dim=1),
    }


def normalized(hidden: Tree, gains: Tree) -> Tree:
    return gains * hidden * jax.lax.rsqrt(jnp.square(hidden).mean(-1, keepdims=True) + NORM_EPSILON)


def rotated(heads: Tree) -> Tree:
    _, length, _, size = heads.shape
    angles = numpy.arange(length)[:, None, None] / 1e4 ** (numpy.arange(0, size, 2) / size)
    cosines, sines = (turn(angles).astype(numpy.float32) for turn in (numpy.cos, numpy.sin))
    first, second = jnp.split(heads, 2, -1)
    return jnp.concatenate([first * cosines - second * sines, second * cosines + first * sines], -1)


def through_block(block: Tree, hidden: Tree, head_size: int) -> Tree:
    inputs = normalized(hidden, block["attention_norm"])
    query, key, value = (
        (inputs @ block[name]).reshape(*hidden.shape[:2], -1, head_size)
        for name in ("query", "key", "value")
    )
    mixed = jax.nn.dot_product_attention(rotated(query), rotated(key), value, is_causal=True)
    hidden = hidden + mixed.reshape(hidden.shape) @ block["output"]
    inputs = normalized(hidden, block["mlp_norm"])
    return hidden + (jax.nn.silu(inputs @ block["gate"]) * (inputs @ block["up"])) @ block["down"]


def mean_loss(weights: Tree, tokens: Tree, head_size: int) -> Tree:
    hidden = weights["embedding"][tokens[:, :-1]]
    for block in weights["blocks"]:
        hidden = through_block(block, hidden, head_size)
    logits = normalized(hidden, weights["norm"]) @ weights["head"]
    wanted = jnp.take_along_axis(logits, tokens[:, 1:, None], -1)
    return (jax.nn.logsumexp(logits, -1, keepdims=True) - wanted).mean()


def train_step(state: Tree, tokens: Tree, count: Tree, head_size: int) -> tuple[Tree, Tree]:
    """Forward, backward, clipping and Adam. `state` has the weights and their two moments."""
    weights, averages, squares = state
    loss, gradients = jax.value_and_grad(mean_loss)(weights, tokens, head_size)
    norm = jnp.sqrt(sum(jnp.square(gradient).sum() for gradient in jax.tree.leaves(gradients)))
    factor = jnp.minimum(1 / (norm + 1e-6), 1)
    clipped = jax.tree.map(lambda gradient: factor * gradient, gradients)
    averages = jax.tree.map(lambda old, new: BETA1 * old + (1 - BETA1) * new, averages, clipped)
    squares = jax.tree.map(lambda old, new: BETA2 * old + (1 - BETA2) * new**2, squares, clipped)

    def updated(weight: Tree, average: Tree, square: Tree) -> Tree:
        root = jnp.sqrt(square / (1 - BETA2**count))
        return weight - RATE / (1 - BETA1**count) * average / (root + ADAM_EPSILON)

    return (jax.tree.map(updated, weights, averages, squares), averages, squares), loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("mode", choices=["tp", "fsdp", "replicate", "one"])
    options = parser.parse_args()
    shape = WORKLOADS[options.workload]
    jax.config.update("jax_num_cpu_devices", 1 if options.mode == "one" else CORES)
    mesh = Mesh(numpy.array(jax.devices("cpu")), (AXIS,))
    weights = initial_weights(shape, options.mode, mesh)

    def zeros_as(weight: Tree) -> Tree:
        return jax.device_put(numpy.zeros(weight.shape, numpy.float32), weight.sharding)

    state = (weights, jax.tree.map(zeros_as, weights), jax.tree.map(zeros_as, weights))
    # The state is updated in place, and keeps its layouts.
    step = jax.jit(
        partial(train_step, head_size=shape.width // shape.heads),
        donate_argnums=0,
        out_shardings=(jax.tree.map(lambda array: array.sharding, state), None),
    )
    rows = PartitionSpec(AXIS) if options.mode in ("fsdp", "replicate") else PartitionSpec()
    random = numpy.random.default_rng(1)
    for index in range(shape.warm_up_steps + shape.timed_steps):
        ids = random.integers(shape.vocabulary, size=(shape.batch, shape.length + 1))
        tokens = jax.device_put(ids, NamedSharding(mesh, rows))
        start = time.perf_counter()
        state, loss = jax.block_until_ready(step(state, tokens, index + 1.0))
        print(json.dumps({"step_ms": 1e3 * (time.perf_counter() - start), "loss": float(loss)}))


if __name__ == "__main__":
    main()

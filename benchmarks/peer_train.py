"""Trains with PyTorch's own parallelism, as one rank. Rank 0 prints a JSON line for each step."""

import argparse
import json
import os
import resource
import time
from collections.abc import Callable
from contextlib import nullcontext

import torch
from peer_model import apply_tensor_parallelism, llama
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import loss_parallel
from workloads import CORES, MICRO_BATCHES, WORKLOADS, Workload

Pass = Callable[[Tensor, Tensor], None]


def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def pipelined(shape: Workload) -> tuple[nn.Module, Pass]:
    rank, middle = distributed.get_rank(), 1 + shape.depth // 2
    whole = llama(shape)
    stage = whole[middle:] if rank else whole[:middle]
    schedule = Schedule1F1B(
        PipelineStage(stage, rank, 2, torch.get_default_device()), MICRO_BATCHES, loss_fn=loss_of
    )

    def run(inputs: Tensor, targets: Tensor) -> None:
        if rank == 0:
            schedule.step(inputs)
        else:
            schedule.step(target=targets, return_outputs=False)

    return stage, run


def sharded(shape: Workload, mode: str, bf16: bool, compiles: bool) -> tuple[nn.Module, Pass]:
    device = torch.get_default_device().type
    mesh = init_device_mesh(device, (distributed.get_world_size(),))
    layers = llama(shape)
    blocks = list(layers)[1:-2]
    if mode == "tp":
        apply_tensor_parallelism(layers, mesh)
    for block in blocks if compiles else []:
        block.compile()
    if mode == "fsdp":
        policy = MixedPrecisionPolicy(torch.bfloat16 if bf16 else None, torch.float32)
        for unit in (*blocks, layers):
            fully_shard(unit, mesh=mesh, mp_policy=policy)
    model: nn.Module = layers
    if mode == "replicate":
        model = nn.parallel.DistributedDataParallel(layers, gradient_as_bucket_view=True)

    def run(inputs: Tensor, targets: Tensor) -> None:
        if mode in ("fsdp", "replicate"):
            inputs, targets = (
                rows.chunk(mesh.size())[distributed.get_rank()] for rows in (inputs, targets)
            )
        with loss_parallel() if mode == "tp" else nullcontext():
            with torch.autocast(device, torch.bfloat16, enabled=bf16 and mode != "fsdp"):
                loss = loss_of(model(inputs), targets)
            torch.autograd.backward(loss)

    return model, run


def clip(model: nn.Module, across_stages: bool) -> None:
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    norm = nn.utils.get_total_norm(gradients, foreach=True)
    if across_stages:
        distributed.all_reduce(norm.square_())
        norm.sqrt_()
    nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, norm, foreach=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("mode", choices=["tp", "fsdp", "replicate", "pipeline", "one"])
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    shape = WORKLOADS[options.workload]
    torch.set_num_threads(CORES if options.mode == "one" else 1)
    torch.manual_seed(0)
    if on_gpu := options.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.set_default_device("cuda")
    distributed.init_process_group("nccl" if on_gpu else "gloo")
    model, run = (
        pipelined(shape)
        if options.mode == "pipeline"
        else sharded(shape, options.mode, options.bf16, options.compile)
    )
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0, fused=True)
    for _ in range(shape.warm_up_steps + shape.timed_steps):
        tokens = torch.randint(shape.vocabulary, (shape.batch, shape.length + 1))
        distributed.barrier()
        start = time.perf_counter()
        run(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous())
        clip(model, across_stages=options.mode == "pipeline")
        optimizer.step()
        optimizer.zero_grad()
        if on_gpu:
            torch.cuda.synchronize()
        own = {
            "step_ms": 1e3 * (time.perf_counter() - start),
            "peak_rss_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        }
        if on_gpu:
            own["peak_gpu_mb"] = torch.cuda.max_memory_allocated() / 2**20
        worst = torch.tensor(list(own.values()))
        distributed.all_reduce(worst, distributed.ReduceOp.MAX)
        if distributed.get_rank() == 0:
            print(json.dumps(dict(zip(own, worst.tolist(), strict=True))))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()

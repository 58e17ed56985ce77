"""Times DTensor's dispatch and Gloo's collectives on two ranks, as bench_micro.cpp does ours."""

import json
import timeit
from collections.abc import Callable
from functools import partial

import torch
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard


def report(name: str, calls: int, call: Callable[[], object]) -> None:
    distributed.barrier()
    microseconds = 1e6 * min(timeit.repeat(call, number=calls, repeat=3)) / calls
    if distributed.get_rank() == 0:
        print(json.dumps({name: microseconds}))


def main() -> None:
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    local = torch.ones(4, 4)
    rows = DTensor.from_local(local, mesh, [Shard(0)])
    whole = DTensor.from_local(local, mesh, [Replicate()])
    report("plain add", 5000, lambda: local + local)
    report("add", 2000, lambda: rows + rows)
    report("plain mm", 5000, lambda: local.mm(local))
    report("mm", 2000, lambda: rows.mm(whole))
    report("plain view", 5000, lambda: local.view(4, 2, 2))
    report("view", 2000, lambda: rows.view(8, 2, 2))
    for kibibytes, calls in ((4, 50), (32 << 10, 2)):
        full, half = torch.zeros(kibibytes * 256), torch.zeros(kibibytes * 128)
        collectives = {
            "all_reduce": partial(distributed.all_reduce, full),
            "all_gather": partial(distributed.all_gather_into_tensor, full, half),
            "reduce_scatter": partial(distributed.reduce_scatter_tensor, half, full),
            "bf16 all_reduce": partial(distributed.all_reduce, full.view(torch.bfloat16)),
            "fp16 all_reduce": partial(distributed.all_reduce, full.view(torch.float16)),
        }
        for kind, call in collectives.items():
            report(f"{kind} {kibibytes} KiB", calls, call)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()

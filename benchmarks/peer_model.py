"""The benchmarks' Llama in PyTorch, and its tensor-parallel plan."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn import functional
from workloads import Workload

EPSILON = 1e-5


@dataclass
class Rotation:
    cosines: Tensor
    sines: Tensor

    @staticmethod
    def of(shape: Workload) -> "Rotation":
        size = shape.width // shape.heads
        angles = torch.arange(shape.length)[:, None] / 1e4 ** (torch.arange(0, size, 2) / size)
        both = torch.cat([angles, angles], 1)
        return Rotation(both.cos(), both.sin())

    def __call__(self, heads: Tensor) -> Tensor:
        first, second = heads.chunk(2, -1)
        return (heads * self.cosines + torch.cat([-second, first], -1) * self.sines).to(heads.dtype)


class Attention(nn.Module):
    def __init__(self, shape: Workload) -> None:
        super().__init__()
        self.head_size = shape.width // shape.heads
        self.rotate = Rotation.of(shape)
        self.q_proj = nn.Linear(shape.width, shape.width, bias=False)
        self.k_proj = nn.Linear(shape.width, shape.kv_heads * self.head_size, bias=False)
        self.v_proj = nn.Linear(shape.width, shape.kv_heads * self.head_size, bias=False)
        self.o_proj = nn.Linear(shape.width, shape.width, bias=False)

    def heads(self, projected: Tensor) -> Tensor:
        return projected.view(*projected.shape[:2], -1, self.head_size).transpose(1, 2)

    def forward(self, hidden: Tensor) -> Tensor:
        mixed = functional.scaled_dot_product_attention(
            self.rotate(self.heads(self.q_proj(hidden))),
            self.rotate(self.heads(self.k_proj(hidden))),
            self.heads(self.v_proj(hidden)),
            is_causal=True,
            enable_gqa=True,
        )
        output: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return output


class Mlp(nn.Module):
    def __init__(self, shape: Workload) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(shape.width, shape.inner, bias=False)
        self.up_proj = nn.Linear(shape.width, shape.inner, bias=False)
        self.down_proj = nn.Linear(shape.inner, shape.width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        gate = functional.silu(self.gate_proj(hidden))
        output: Tensor = self.down_proj(gate * self.up_proj(hidden))
        return output


class Block(nn.Module):
    def __init__(self, shape: Workload) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(shape.width, EPSILON)
        self.attention = Attention(shape)
        self.mlp_norm = nn.RMSNorm(shape.width, EPSILON)
        self.mlp = Mlp(shape)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = hidden + self.attention(self.attention_norm(hidden))
        output: Tensor = hidden + self.mlp(self.mlp_norm(hidden))
        return output


def llama(shape: Workload) -> nn.Sequential:
    """The embedding, the blocks, a norm and the head."""
    return nn.Sequential(
        nn.Embedding(shape.vocabulary, shape.width),
        *(Block(shape) for _ in range(shape.depth)),
        nn.RMSNorm(shape.width, EPSILON),
        nn.Linear(shape.width, shape.vocabulary, bias=False),
    )


def apply_tensor_parallelism(model: nn.Sequential, mesh: DeviceMesh) -> None:
    """Megatron's plan, with sequence and loss parallelism."""
    sequence = Shard(1)
    gather = PrepareModuleInput(input_layouts=sequence, desired_input_layouts=Replicate())
    plan: dict[str, ParallelStyle] = {
        "*_norm": SequenceParallel(),
        "attention": gather,
        "attention.[qkv]_proj": ColwiseParallel(),
        "attention.o_proj": RowwiseParallel(output_layouts=sequence),
        "mlp": gather,
        "mlp.[gu]*_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(output_layouts=sequence),
    }
    embedding, *blocks, norm, head = model
    parallelize_module(
        embedding, mesh, RowwiseParallel(input_layouts=Replicate(), output_layouts=sequence)
    )
    for block in blocks:
        parallelize_module(block, mesh, plan)
    parallelize_module(norm, mesh, SequenceParallel())
    parallelize_module(head, mesh, ColwiseParallel(input_layouts=sequence, use_local_output=False))

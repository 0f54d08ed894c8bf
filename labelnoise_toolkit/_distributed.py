"""Keep learned state equal on all ranks: every rank learns from the rows of all of them."""

import torch
from torch import Tensor
from torch import distributed as dist


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def gather_rows(tensors: list[Tensor]) -> tuple[list[Tensor], slice]:
    """Join each tensor's rows across ranks, and say which rows are this rank's. Batches may differ in size."""
    ranks = world_size()
    if ranks == 1:
        return tensors, slice(None)
    rows = len(tensors[0])
    counts = torch.zeros(ranks, dtype=torch.long, device=tensors[0].device)
    counts[rank()] = rows
    dist.all_reduce(counts)
    sizes = counts.tolist()
    joined = []
    for tensor in tensors:
        padded = torch.cat([tensor, tensor.new_zeros(max(sizes) - rows, *tensor.shape[1:])])
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded)
        joined.append(torch.cat([part[:size] for part, size in zip(parts, sizes)]))
    start = sum(sizes[: rank()])
    return joined, slice(start, start + rows)


def from_first_rank(tensor: Tensor) -> Tensor:
    if world_size() > 1:
        tensor = tensor.contiguous()
        dist.broadcast(tensor, 0)
    return tensor

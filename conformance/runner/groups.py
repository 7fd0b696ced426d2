"""The communicators that a backend finds in `groups`, from MPI or torch.distributed."""

import math
from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import numpy as np

from moespec.conformance.backend import Backend
from moespec.spec.registry import operator
from moespec.spec.tensors import Attrs

Partition: TypeAlias = tuple[tuple[int, ...], ...]


def partitions(op: str, attrs: Attrs) -> dict[str, Partition]:
    """For each group name in the attributes, the sets of ranks that each form one group of that name."""
    groups = operator(op).groups
    sizes = [attrs[size] for size in groups.values()]
    grid = np.arange(math.prod(sizes)).reshape(sizes, order="F")
    return {
        attrs[name]: tuple(map(tuple, np.moveaxis(grid, axis, -1).reshape(-1, sizes[axis]).tolist()))
        for axis, name in reversed(list(enumerate(groups)))
    }


class World(ABC):
    """All the ranks that were started. A case on fewer ranks uses the first of them."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self._made: dict[tuple[str, Partition], Any] = {}

    def groups(self, op: str, attrs: Attrs) -> dict[str, Any]:
        """This rank's communicators. Every rank of the world calls this, in the case or not."""
        named = partitions(op, attrs)
        for partition in named.values():
            # Some libraries, such as Ascend's, let no other operator use their communicator.
            if (op, partition) not in self._made:
                self._made[op, partition] = self._split(partition)
        return {name: self._made[op, partition] for name, partition in named.items()}

    @abstractmethod
    def _split(self, partition: Partition) -> Any: ...

    @abstractmethod
    def close(self) -> None: ...


class MpiWorld(World):
    def __init__(self) -> None:
        from mpi4py import MPI

        self._mpi = MPI
        super().__init__(MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size)

    def _split(self, partition: Partition) -> Any:
        mine = next((members[0] for members in partition if self.rank in members), self._mpi.UNDEFINED)
        return self._mpi.COMM_WORLD.Split(mine, self.rank)

    def close(self) -> None:
        self._mpi.Finalize()


class TorchWorld(World):
    def __init__(self, torch_backend: str) -> None:
        import torch.distributed

        self._dist = torch.distributed
        if not self._dist.is_initialized():
            self._dist.init_process_group(torch_backend)
        super().__init__(self._dist.get_rank(), self._dist.get_world_size())

    def _split(self, partition: Partition) -> Any:
        # torch wants every rank to take part in making every group.
        made = [(members, self._dist.new_group(list(members))) for members in partition]
        return next((group for members, group in made if self.rank in members), None)

    def close(self) -> None:
        self._dist.destroy_process_group()


def join_world(backend: Backend) -> World:
    return TorchWorld(backend.torch_backend) if backend.launcher == "torch" else MpiWorld()

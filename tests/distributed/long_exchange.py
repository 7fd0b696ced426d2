"""Two ranks exchange more bytes than 32 bits can count. `.ci/check-open-mpi --long` runs this."""

import numpy as np
from mpi4py import MPI

from moespec.distributed.groups import engine_for

engine = engine_for(MPI.COMM_WORLD, 600)
rank = engine.rank
PERIOD = 1_000_003  # A prime, so that a part in the wrong place shows.
patterns = [np.random.default_rng(seed).integers(0, 256, PERIOD, np.uint8) for seed in (0, 1)]


def assert_holds(part, source, offset):
    expected = np.roll(patterns[source], -offset)
    for start in range(0, len(part), PERIOD):
        assert np.array_equal(part[start : start + PERIOD], expected[: len(part) - start])


# To the other rank, over 4 GiB. Then to itself, over 2 GiB, which also puts the next part that far in.
for sizes in ([[3, 2**32 + 5], [7, 11]], [[2**31 + 1, 9], [13, 0]]):
    received = [row[rank] for row in sizes]
    receive = np.empty(sum(received), np.uint8)
    engine.all_to_all(np.resize(patterns[rank], sum(sizes[rank])), sizes[rank], receive, received)
    for source, part in enumerate(np.split(receive, received[:1])):
        assert_holds(part, source, sum(sizes[source][:rank]))
    del receive, part
    MPI.COMM_WORLD.barrier()

receive = np.empty(2 * (2**30 + 1), np.uint8)
engine.all_gather(np.resize(patterns[rank], len(receive) // 2), receive)
for source, part in enumerate(np.split(receive, 2)):
    assert_holds(part, source, 0)
print(f"rank {rank} on {MPI.get_vendor()[0]}: every byte arrived")

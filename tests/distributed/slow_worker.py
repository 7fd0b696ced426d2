"""Ends straight after a collective over gloo, whose worker threads run only while this one waits."""

import atexit
import os
import sys
import weakref

import numpy as np
from torch import distributed

from moespec.distributed.groups import engine_for

# The first hook runs last.
atexit.register(lambda: print("held" if lent() is not None else "released"))

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
for thread in set(map(int, os.listdir("/proc/self/task"))) - {os.getpid()}:
    os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
sys.setswitchinterval(10)

engine, buffer = engine_for(distributed.group.WORLD, 120), np.zeros(1, np.uint8)
engine.all_gather(np.ones(1, np.uint8), buffer)
lent = weakref.ref(buffer)
del buffer

"""The faults. Each module lists its own in ``FAULTS``."""

import pkgutil
from functools import cache
from importlib import import_module

from moespec.conformance.faults.fault import Fault
from moespec.spec.registry import operator


@cache
def catalogue() -> tuple[Fault, ...]:
    modules = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    faults = [fault for module in modules for fault in module.FAULTS]
    return tuple(sorted(faults, key=lambda fault: (operator(fault.kernel.op).number, fault.label)))

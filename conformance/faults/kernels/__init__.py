"""Correct float32 kernels, cut into small named steps so that a fault can replace one."""

from .base import Kernel
from .dispatch import Combine, Dispatch, PartialDispatch, RandomRouting
from .distributed import FusedLayer, GatherMatMul, ScatterMatMul
from .experts import ExpertChoice, Experts, QuantizedExperts, RaggedMatMul
from .router import Router

__all__ = [
    "KERNELS",
    "Combine",
    "Dispatch",
    "ExpertChoice",
    "Experts",
    "FusedLayer",
    "GatherMatMul",
    "Kernel",
    "PartialDispatch",
    "QuantizedExperts",
    "RaggedMatMul",
    "RandomRouting",
    "Router",
    "ScatterMatMul",
]

KERNELS: dict[str, type[Kernel]] = {
    kernel.op: kernel
    for kernel in (
        Router,
        RandomRouting,
        PartialDispatch,
        Dispatch,
        RaggedMatMul,
        Combine,
        Experts,
        QuantizedExperts,
        ExpertChoice,
        FusedLayer,
        GatherMatMul,
        ScatterMatMul,
    )
}

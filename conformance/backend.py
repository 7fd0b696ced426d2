"""What a vendor writes: the adapter between the suite and a kernel."""

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal

from moespec.errors import MoespecError
from moespec.spec.registry import operator, operators
from moespec.spec.tensors import Attrs, Tensors


class Unsupported(Exception):
    """Raised by `Backend.run` for a call that the kernel cannot take. Inside a claim, it is no pass."""


class Misbehaved(RuntimeError):
    """Raised by `Backend.run` when the adapter sees its kernel do wrong. That is never a refusal."""

    def __init__(self, message: str, *, modified_input: bool = False) -> None:
        super().__init__(message)
        self.modified_input = modified_input


class Unavailable(MoespecError):
    """Raised by a backend's constructor when it cannot run here. Say why, and what to install."""


def all_dtypes(ops: Iterable[str] | None = None, opset: int = 1) -> dict[str, list[str]]:
    """The `supports` that claims every dtype of these operators, or of all that the opset has."""
    claimed = operators(opset) if ops is None else [operator(name, opset) for name in ops]
    return {op.name: list(op.dtypes) for op in claimed}


class Backend:
    """An adapter. `name`, `supports` and `run` are all that it needs.

    It is constructed without arguments in a worker process, once on every rank. Keep the claims at
    class level and import device libraries in the constructor: `moespec backends` can then show the
    claims on a machine that lacks the device.
    """

    name: str
    supports: Mapping[str, Sequence[str]]
    """Operator -> the dtypes of its first input."""

    opset: int = 1
    """The opset of the claims. No case, input, attribute or dtype of a later one reaches the adapter."""

    limits: Mapping[str, Sequence[str]] = MappingProxyType({})
    """Operator -> expressions in the constraint language. The claim covers calls for which all hold."""

    options: Sequence[str] = ()
    """Arithmetic that the specification allows only when it is declared, such as "tf32"."""

    refuses_invalid: bool = False
    """The claim that `run` raises an exception for a call that breaks a constraint."""

    views: bool = False
    """The claim that `run` takes inputs with strided rows, as slices of larger arrays have."""

    simulated: bool = False
    """The kernels run on the CPU in place of their device, so that a run certifies no device."""

    launcher: Literal["mpi", "torch"] = "mpi"
    """What starts the processes of a case on several ranks: mpiexec or torchrun."""

    torch_backend: str = "gloo"
    """With the torch launcher, what `init_process_group` is given after the constructor has run."""

    groups: Mapping[str, Any] = MappingProxyType({})
    """Set before each call on several ranks: this rank's communicators, by the names in the attributes.

    They are `mpi4py.MPI.Comm` or `torch.distributed.ProcessGroup` objects, as `launcher` says.
    """

    def run(self, op: str, inputs: Tensors, attrs: Attrs) -> Tensors:
        """Compute this rank's outputs from this rank's inputs. `attrs` has its defaults filled in."""
        return self.run_ranks(op, [inputs], attrs)[0]

    def run_ranks(self, op: str, inputs: list[Tensors], attrs: Attrs) -> list[Tensors]:
        """Override to compute all ranks of a case in one process. It then needs no `run` and no launcher."""
        raise NotImplementedError

    def describe(self) -> Mapping[str, str]:
        """The device and library versions, for the certificate: {"device": "...", "driver": "..."}."""
        return {}

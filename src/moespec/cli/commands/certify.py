"""moespec certify"""

import contextlib
import os
import secrets
import shlex
import socket
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from moespec.cli import model_options, options
from moespec.errors import MoespecError
from moespec.text import plain_text

if TYPE_CHECKING:
    from moespec.conformance.runner.isolated import Meeting


def command(
    backend: options.BackendOption = "cpu",
    python: options.PythonOption = None,
    op: options.OpOption = None,
    tier: options.TierOption = options.Tier.full,
    seed: options.SeedOption = 0,
    out: options.OutOption = options.DEFAULT_OUT,
    case: options.CaseOption = None,
    shard: options.ShardOption = None,
    waivers: options.WaiversOption = None,
    timeout: options.TimeoutOption = None,
    memory: options.MemoryOption = None,
    shrink: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="The time for shrinking failures, in all.")
    ] = 20,
    max_ranks: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Claim only the cases on at most N processes.")
    ] = None,
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Wait for ranks that you start with `moespec worker`."),
    ] = None,
    model: model_options.ModelOption = None,
    expert_shard: model_options.ExpertShardOption = None,
    tensor_parallel: model_options.TensorParallelOption = None,
    dtype: model_options.DtypeOption = None,
    quantization: model_options.QuantizationOption = None,
) -> None:
    """Run the conformance suite on a backend, and write its certificate.

    The same command resumes a run that was interrupted.

    Exit 0: every claimed case passed. 1: some failed. 2: it could not start.
    3: none failed, but some did not run, or a full run is below the coverage floor.
    """
    # Before NumPy loads. Its BLAS threads would spin between the judge's products, on the worker's cores.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

    from moespec.cli.progress import ProgressDisplay
    from moespec.cli.summary import conclude
    from moespec.conformance.certificate.waivers import read_waivers
    from moespec.conformance.runner.certify import certify
    from moespec.conformance.runner.environment import find_environment
    from moespec.conformance.runner.isolated import IsolatedBackend, limits_for
    from moespec.conformance.runner.signals import interruptible
    from moespec.conformance.runner.sources import collecting

    selection = options.select(tier, seed, op, case, shard)
    selection = model_options.with_model(selection, model, expert_shard, tensor_parallel, dtype, quantization)
    limits = limits_for(selection.tier, timeout, memory)
    granted = read_waivers(waivers) if waivers else []
    environment = find_environment(python)
    with (
        interruptible(),
        collecting() as sources,
        _meeting(listen, backend, python) as meeting,
        IsolatedBackend(
            backend, limits, python=environment, max_ranks=max_ranks, meeting=meeting
        ) as isolated,
        ProgressDisplay() as display,
    ):
        report, fingerprint = certify(
            isolated, sources, selection, out, waivers=granted, shrink_seconds=shrink, observer=display
        )
    if isolated.printed:
        print(
            "The backend printed while it ran. The report keeps that text for failed cases.", file=sys.stderr
        )
    conclude(report, out, fingerprint)


@contextlib.contextmanager
def _meeting(address: str | None, backend: str, python: str | None) -> Iterator["Meeting | None"]:
    from moespec.conformance.runner.isolated import Meeting
    from moespec.conformance.runner.wire import TOKEN_VARIABLE, parse_address

    if address is None:
        yield None
        return
    host, port = parse_address(address)
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise MoespecError(f"cannot listen on {address}: {error}") from None
    with listener:
        given = os.environ.get(TOKEN_VARIABLE)
        token = given or secrets.token_hex(16)
        address = f"{address.rpartition(':')[0]}:{listener.getsockname()[1]}"
        chosen = ["--backend", backend, *(["--python", python] if python else [])]
        worker = shlex.join(["moespec", "worker", *chosen, "--connect", address])
        setting = f"{TOKEN_VARIABLE}=${TOKEN_VARIABLE}" if given else f"{TOKEN_VARIABLE}={token}"
        print(
            plain_text(f"Have your launcher run this on every rank:\n    env {setting} {worker}"),
            file=sys.stderr,
        )
        yield Meeting(listener, token)

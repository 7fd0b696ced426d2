"""moespec worker"""

import os
import socket
import time
from typing import Annotated

import typer

from moespec.cli import options
from moespec.errors import MoespecError

_WAIT_SECONDS = 120


def command(
    connect: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where `certify --listen` listens.")],
    backend: options.BackendOption = "cpu",
    python: options.PythonOption = None,
) -> None:
    """Be one rank of a `certify --listen` run. Start it with mpiexec or torchrun, on any hosts.

    MOESPEC_TOKEN must hold the secret that certify printed, or was given in the same variable.
    """
    from moespec.conformance.runner.environment import find_environment
    from moespec.conformance.runner.wire import TOKEN_VARIABLE, parse_address
    from moespec.conformance.runner.worker import serve

    address = parse_address(connect)
    if not os.environ.get(TOKEN_VARIABLE):
        raise MoespecError(f"set {TOKEN_VARIABLE} to the secret that `moespec certify --listen` printed")
    environment = find_environment(python)
    spec = environment.locate(backend)
    with _connect(address) as runner:
        # The launcher knows this process as its rank, so the other Python takes its place.
        if environment.typed:
            runner.set_inheritable(True)
            words = [*environment.command("joined"), spec, str(runner.fileno())]
            os.execve(environment.executable, words, environment.variables())
        raise typer.Exit(serve(spec, runner, among_ranks=True))


def _connect(address: tuple[str, int]) -> socket.socket:
    """A scheduler may start the ranks before the runner."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        try:
            runner = socket.create_connection(address, _WAIT_SECONDS)
        except OSError as error:
            if not isinstance(error, ConnectionRefusedError) or time.monotonic() > deadline:
                raise MoespecError(f"cannot reach the runner at {address[0]}:{address[1]}: {error}") from None
            time.sleep(0.5)
        else:
            runner.settimeout(None)
            runner.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            return runner

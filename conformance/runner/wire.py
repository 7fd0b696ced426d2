"""Messages between the runner and a worker: a JSON object, then tensors as raw bytes. Never pickle.

worker -> runner   {token, pid}                      on connecting
                   {rank, ranks, backend}            once it is ready, or {unavailable, backend}
runner -> worker   {op, attrs, ranks, ...} + inputs  to every rank; a rank outside the case gets no tensors
worker -> runner   {trouble, message, log} + outputs
runner -> worker   {stop}
"""

import json
import socket
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from ...spec.errors import MoespecError
from ...spec.tensors import Tensors
from ..tensorfile import TensorFileError, decode, encode

TOKEN_VARIABLE = "MOESPEC_TOKEN"
PATH_VARIABLE = "MOESPEC_SEARCH_PATH"

_LENGTHS = struct.Struct("<QQ")
_MAX_JSON_BYTES = 1 << 20


def send(peer: socket.socket, message: Mapping[str, Any], tensors: Sequence[Tensors] = ()) -> None:
    text = json.dumps(message).encode()
    pieces = list(encode(tensors))
    peer.sendall(_LENGTHS.pack(len(text), sum(map(len, pieces))) + text)
    for piece in pieces:
        peer.sendall(piece)


def receive(peer: socket.socket, max_tensor_bytes: int = 0) -> tuple[dict[str, Any], list[Tensors]]:
    """The next message. Raises ConnectionError if the peer has gone or does not keep to the protocol."""
    text_bytes, tensor_bytes = _LENGTHS.unpack(_read(peer, _LENGTHS.size))
    if text_bytes > _MAX_JSON_BYTES or tensor_bytes > max_tensor_bytes + _MAX_JSON_BYTES:
        raise ConnectionError("the message is too long")
    try:
        return dict(json.loads(_read(peer, text_bytes))), decode(_read(peer, tensor_bytes))
    except (ValueError, TypeError, RecursionError, TensorFileError) as error:
        raise ConnectionError(f"the message is damaged: {error}") from None


def hasten(peer: socket.socket) -> None:
    """A message is several writes, which TCP would otherwise hold back."""
    if peer.family != socket.AF_UNIX:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise MoespecError(f"'{text}' is not an address of the form HOST:PORT")
    return host.strip("[]"), int(port)


def _read(peer: socket.socket, count: int) -> bytearray:
    data = bytearray(count)
    rest = memoryview(data)
    while rest:
        received = peer.recv_into(rest)
        if not received:
            raise ConnectionError("the connection was closed")
        rest = rest[received:]
    return data

"""Messages between the runner and a worker: a JSON object, then tensors as raw bytes. Never pickle.

worker -> runner   {token, pid}                      on connecting
                   {rank, ranks, backend, version}   once it is ready, or {unavailable, backend}
runner -> worker   {op, attrs, ranks, ...} + inputs  to every rank; a rank outside the case gets no tensors
                   {..., keep}                       the inputs to hold for the next call, which may omit them
worker -> runner   {trouble, message, log} + outputs
runner -> worker   {stop}
"""

import json
import socket
import struct
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from moespec.conformance.tensorfile import Allocator, TensorFileError, encode, read
from moespec.errors import MoespecError
from moespec.spec.tensors import Tensors

TOKEN_VARIABLE = "MOESPEC_TOKEN"
PATH_VARIABLE = "MOESPEC_SEARCH_PATH"

_LENGTHS = struct.Struct("<QQ")
_MAX_JSON_BYTES = 1 << 20
_JOINED_BYTES = 1 << 20


def send(peer: socket.socket, message: Mapping[str, Any], tensors: Sequence[Tensors] = ()) -> None:
    text = json.dumps(message).encode()
    pieces = list(encode(tensors))
    size = sum(map(len, pieces))
    pieces.insert(0, _LENGTHS.pack(len(text), size) + text)
    # Each write wakes the peer, which costs more than copying a small message into one piece.
    for piece in [b"".join(pieces)] if size < _JOINED_BYTES else pieces:
        peer.sendall(piece)


def receive(
    peer: socket.socket, max_tensor_bytes: int = 0, empty: Allocator = np.empty
) -> tuple[dict[str, Any], list[Tensors]]:
    """The next message. Raises ConnectionError if the peer has gone or does not keep to the protocol."""
    _fill(peer, memoryview(lengths := bytearray(_LENGTHS.size)))
    text_bytes, tensor_bytes = _LENGTHS.unpack(lengths)
    if text_bytes > _MAX_JSON_BYTES or tensor_bytes > max_tensor_bytes + _MAX_JSON_BYTES:
        raise ConnectionError("the message is too long")
    _fill(peer, memoryview(text := bytearray(text_bytes)))
    try:
        return dict(json.loads(text)), read(partial(_fill, peer), tensor_bytes, empty)
    except (ValueError, TypeError, RecursionError, TensorFileError) as error:
        raise ConnectionError(f"the message is damaged: {error}") from None


def hasten(peer: socket.socket) -> None:
    """A large message is several writes, which TCP would otherwise hold back."""
    if peer.family != socket.AF_UNIX:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def parse_address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise MoespecError(f"'{text}' is not an address of the form HOST:PORT")
    return host.strip("[]"), int(port)


def _fill(peer: socket.socket, buffer: memoryview) -> None:
    while buffer:
        received = peer.recv_into(buffer)
        if not received:
            raise ConnectionError("the connection was closed")
        buffer = buffer[received:]

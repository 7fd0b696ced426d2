"""Running an exported folder: no torch, no transformers."""

from .chat import Chat
from .decoder import Decoder
from .folder import Manifest, read_manifest
from .prompting import Vocabulary
from .sampling import Sampler
from .text import Generation, TextModel

__all__ = ["Chat", "Decoder", "Generation", "Manifest", "Sampler", "TextModel", "Vocabulary", "read_manifest"]

"""Running an exported folder: no torch, no transformers."""

from moespec.runtime.folder import Manifest, read_manifest
from .chat import Chat
from .decoder import Decoder
from .prompting import Vocabulary
from .sampling import Sampler
from .text import Generation, TextModel

__all__ = ["Chat", "Decoder", "Generation", "Manifest", "Sampler", "TextModel", "Vocabulary", "read_manifest"]

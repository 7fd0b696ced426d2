"""Running an exported folder: no torch, no transformers."""

from .chat import Chat
from .decoder import Decoder
from .prompting import Vocabulary
from .sampling import Sampler
from .text import Generation, TextModel

__all__ = ["Chat", "Decoder", "Generation", "Sampler", "TextModel", "Vocabulary"]

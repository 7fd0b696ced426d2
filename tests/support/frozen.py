"""The samples under tests/frozen, of what users stored with each release."""

import shutil
from pathlib import Path

import numpy as np

FROZEN = Path(__file__).resolve().parents[1] / "frozen"


def sample(kind, release, ending=".zip"):
    return FROZEN / kind / f"{release}{ending}"


def unpacked(kind, release, parent):
    shutil.unpack_archive(sample(kind, release), parent / kind / release)
    return parent / kind / release


def logits_of(model, ids, mask):
    """Over a padded prompt, then through the cache."""
    decoder, steps = model.decoder(batch=2), [slice(0, 9), slice(9, 10), slice(10, 12)]
    return np.hstack([decoder.step(ids[:, new], mask[:, new], keep=0) for new in steps])

"""Exports made with the newest onnx and onnxruntime must run with the oldest.

python .ci/sample_exports.py write FOLDER    needs the export extra
python .ci/sample_exports.py run FOLDER      needs the generate extra
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

import moespec
from moespec.generation import Decoder, TextModel

# Between them: fused attention with sinks, a recurrent layer, and each quantised operator.
SAMPLES = {"float32": ("gpt_oss", None, 1e-4), "int4": ("granitemoehybrid", "int4", 0.05)}
IDS = np.arange(1, 25).reshape(2, 12)
MASK = np.arange(12) >= np.array([[0], [3]])


def logits(decoder: Decoder) -> np.ndarray:
    """A padded prompt, several tokens for each row, and one token."""
    steps = [slice(0, 7), slice(7, 11), slice(11, 12)]
    return np.hstack([decoder.step(IDS[:, new], MASK[:, new], keep=0) for new in steps])[MASK]


def write(folder: Path) -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.tiny_models import save_byte_tokenizer, tiny_model

    for name, (family, quantize, _) in SAMPLES.items():
        with tempfile.TemporaryDirectory() as checkpoint:
            tiny_model(family, vocab_size=save_byte_tokenizer(checkpoint)).save_pretrained(checkpoint)
            # The export is checked against torch, so its logits here can be the reference.
            moespec.export(checkpoint, folder / name, quantize=quantize, verbose=False)
        np.save(folder / f"{name}.npy", logits(TextModel(folder / name).decoder(batch=2)))


def run(folder: Path) -> None:
    for name, (*_, tolerance) in SAMPLES.items():
        expected = np.load(folder / f"{name}.npy")
        onnxruntime.InferenceSession(folder / name / "genai.onnx")
        for kernels in (True, False):
            got = logits(TextModel(folder / name, kernels=kernels).decoder(batch=2))
            errors = np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)
            # Rounded activations change the routing of a token now and then.
            error = errors.max() if name == "float32" else np.median(errors)
            print(f"onnxruntime {onnxruntime.__version__}, {name}, kernels {kernels}: error {error:.1e}")
            if not error < tolerance:
                sys.exit(f"that is more than {tolerance}")


if __name__ == "__main__":
    {"write": write, "run": run}[sys.argv[1]](Path(sys.argv[2]))

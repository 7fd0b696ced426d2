"""`moespec export`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from moespec.text import plain_text


class Dtype(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"
    float16 = "float16"


class Quantize(StrEnum):
    int8 = "int8"
    int4 = "int4"


class Activations(StrEnum):
    int8 = "int8"
    float32 = "float32"


def command(
    model: Annotated[str, typer.Argument(help="A Hugging Face model id, or the folder of a saved model.")],
    out_dir: Annotated[Path, typer.Argument(help="Receives model.onnx, its weights and the tokenizer.")],
    dtype: Annotated[
        Dtype | None, typer.Option(help="How the experts are stored.", show_default="as in the checkpoint")
    ] = None,
    quantize: Annotated[
        Quantize | None, typer.Option(help="Quantise the experts and every other large matrix.")
    ] = None,
    block_size: Annotated[
        int | None,
        typer.Option(
            help="How many weights of an expert share a scale: 32, 64, 128 or 256.",
            show_default="128 in int8, 64 or 32 in int4",
        ),
    ] = None,
    activations: Annotated[
        Activations, typer.Option(help="int8 lets quantised products round their activations, for speed.")
    ] = Activations.int8,
    fuse: Annotated[bool, typer.Option(help="Use onnxruntime's own attention and rotary operators.")] = True,
    genai: Annotated[
        bool, typer.Option(help="Add what onnxruntime-genai needs, with this platform's library of kernels.")
    ] = True,
    tokenizer: Annotated[bool, typer.Option(help="Save the model's tokenizer with it.")] = True,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an export in OUT_DIR.")] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run Python code that comes with the model.")
    ] = False,
) -> None:
    """Export a Mixture-of-Experts language model to ONNX, and check it against torch."""
    from moespec.progress import Display

    with Display() as display:
        display.begin("Importing torch", None)
        from moespec.exporter import export

        report = export(
            model,
            out_dir,
            dtype=dtype and dtype.value,
            quantize=quantize and quantize.value,
            block_size=block_size,
            activations=activations.value,
            fuse=fuse,
            genai=genai,
            tokenizer=None if tokenizer else False,
            overwrite=overwrite,
            trust_remote_code=trust_remote_code,
            progress=display.follow,
            verbose=False,
        )
    print(plain_text(str(report)))

"""`moespec generate`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from moespec.text import plain_text


def command(
    folder: Annotated[Path, typer.Argument(help="A folder that `moespec export` wrote.")],
    prompt: Annotated[str, typer.Argument(help="The text to answer or continue. '-' reads standard input.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Stop after this many tokens.")] = 256,
    chat: Annotated[
        bool | None,
        typer.Option("--chat/--raw", help="Apply the chat template, or not.", show_default="if there is one"),
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message for the chat template.")] = None,
    temperature: Annotated[float, typer.Option(help="0 is greedy; above 0 samples.")] = 0.0,
    top_k: Annotated[int, typer.Option(help="Sample among this many tokens; 0 is all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample within this much probability.")] = 1.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    threads: Annotated[int | None, typer.Option(min=1, show_default="one a core")] = None,
    kernels: Annotated[bool, typer.Option(help="Load our kernels, or run in stock onnxruntime.")] = True,
) -> None:
    """Generate text with an exported model. The text goes to standard output, the speed to standard error."""
    from moespec.generation import Generation, Sampler, TextModel

    sampler = Sampler(temperature, top_k, top_p, seed)
    model = TextModel(folder, threads=threads, kernels=kernels)
    if prompt == "-":
        prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    run = Generation(model.vocabulary.encode(prompt, chat, system))
    for piece in model.vocabulary.stream(run.prompt, model.tokens(run, max_new_tokens, sampler)):
        print(plain_text(piece), end="", flush=True)
    print(flush=True)

    speed = f"prompt: {len(run.prompt)} tokens, {len(run.prompt) / run.prefill_seconds:.1f} tokens/s; "
    speed += f"generated: {len(run.tokens)} tokens"
    if len(run.tokens) > 1:
        speed += f", {(len(run.tokens) - 1) / run.decode_seconds:.1f} tokens/s"
    print(speed, file=sys.stderr)

"""A chat with an exported model in onnxruntime-genai, on our kernels. It needs nothing of moespec's Python.

    pip install onnxruntime-genai
    python examples/genai_chat.py FOLDER

Each line of standard input is a turn. The cache is kept from one turn to the next.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterator

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or genai reports its use to Microsoft

import onnxruntime_genai as og


class Conversation:
    def __init__(self, folder: str) -> None:
        self.model = og.Model(folder)  # genai_config.json names the library of kernels
        self.tokenizer = og.Tokenizer(self.model)
        self.tokenizer.update_options(add_special_tokens="false", skip_special_tokens="false")
        self.generator = og.Generator(self.model, og.GeneratorParams(self.model))
        self.messages: list[dict[str, str]] = []

    def reply(self, text: str, max_new_tokens: int) -> Iterator[str]:
        self.messages.append({"role": "user", "content": text})
        template = self.tokenizer.apply_chat_template(json.dumps(self.messages), add_generation_prompt=True)
        prompt, known = self.tokenizer.encode(template).tolist(), self.generator.get_sequence(0).tolist()
        if prompt[: len(known)] != known:  # the template or the tokenizer spells an earlier turn otherwise
            self.generator, known = og.Generator(self.model, og.GeneratorParams(self.model)), []
        self.generator.append_tokens(prompt[len(known) :])

        stream, answer = self.tokenizer.create_stream(), ""
        for _ in range(max_new_tokens):
            self.generator.generate_next_token()
            if self.generator.is_done():
                break
            answer += (piece := stream.decode(self.generator.get_next_tokens()[0]))
            yield piece
        else:
            # genai 0.18 has not yet fed the last token to the model, and append_tokens would skip it.
            # This feeds it. After an end token there is none to feed, and the call must not be made.
            self.generator.get_logits()
        # gpt-oss thinks aloud in a channel of its own, and its template takes back only the final one.
        content = answer.partition("<|channel|>final<|message|>")[2] if "<|channel|>" in answer else answer
        self.messages.append({"role": "assistant", "content": content})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="what `moespec export` wrote")
    parser.add_argument("--max-new-tokens", type=int, default=256)
    arguments = parser.parse_args()
    conversation = Conversation(arguments.folder)
    for line in filter(None, map(str.strip, sys.stdin)):
        for piece in conversation.reply(line, arguments.max_new_tokens):
            print(piece, end="", flush=True)
        print(flush=True)


if __name__ == "__main__":
    main()

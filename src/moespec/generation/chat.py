"""A conversation that keeps its cache from turn to turn."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from .prompting import Message
from .sampling import Sampler
from .text import Generation, TextModel

_THINKING = re.compile(
    r"<\|channel\|>analysis<\|message\|>(.*?)(?:<\|end\|>(?:<\|start\|>(?:assistant)?)?|\Z)", re.DOTALL
)
_FINAL = "<|channel|>final<|message|>"


class Chat:
    messages: list[Message]
    """The conversation so far. It may be edited between turns, to add a tool's result, say."""
    last: Generation | None
    """The run that gave the last reply."""

    def __init__(
        self, model: TextModel, messages: Sequence[Message] = (), tools: Sequence[Any] | None = None
    ) -> None:
        self.messages, self.last = list(messages), None
        self._model, self._tools, self._decoder = model, tools, model.decoder()

    def reply(
        self,
        text: str | None = None,
        max_new_tokens: int = 256,
        sampler: Sampler | None = None,
        *,
        repetition_penalty: float | None = None,
    ) -> Iterator[str]:
        """Add `text` as the user's turn, if there is any, and yield the answer piece by piece.

        An answer that is cut short joins the conversation as far as it got. A turn that fails before
        its answer starts leaves the conversation as it was.
        """
        asked = [] if text is None else [{"role": "user", "content": text}]
        vocabulary = self._model.vocabulary
        # A template may rewrite earlier turns, so the whole conversation is encoded each time.
        run = self.last = Generation(vocabulary.encode([*self.messages, *asked], tools=self._tools))
        tokens = self._model.tokens(
            run, max_new_tokens, sampler, repetition_penalty=repetition_penalty, decoder=self._decoder
        )
        answer = ""
        try:
            for piece in vocabulary.stream(run.prompt, tokens):
                answer += piece
                yield piece
        finally:
            if run.tokens:
                self.messages += [*asked, _as_message(answer)]


def _as_message(answer: str) -> Message:
    """gpt-oss answers in channels, and its template takes them back only as separate fields."""
    thinking, content = "\n".join(_THINKING.findall(answer)), _THINKING.sub("", answer).removeprefix(_FINAL)
    return {"role": "assistant", "content": content, **({"thinking": thinking} if thinking else {})}

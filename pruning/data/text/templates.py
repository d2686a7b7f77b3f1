"""Rendering conversations by a model's chat template, in a process of its own."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from prunery.errors import InputError
from pruning.data.text import template_process
from pruning.data.text.conversations import Conversation
from pruning.data.text.template_process import Rendered

SECONDS = 20.0
"""For a template that does not end. Real ones take milliseconds, and a busy machine must not fail them."""


@contextmanager
def chat_renderer(template: str, special_tokens: dict[str, str]) -> Iterator[Callable[[Conversation], list[Rendered]]]:
    command, pipe = [sys.executable, "-P", template_process.__file__], subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, encoding="ascii")

    def send(request: object) -> None:
        # A process that has ended shows in its missing reply.
        with suppress(BrokenPipeError):
            print(json.dumps(request, default=str), file=process.stdin, flush=True)

    def render(conversation: Conversation) -> list[Rendered]:
        assert process.stdout is not None
        send(vars(conversation))
        reply = json.loads(process.stdout.readline() or '{"error": "it does not end, and was stopped"}')
        if "error" in reply:
            detail = (
                f"The model's chat template fails on {conversation.where}: {_encodable(reply['error']).rstrip('.')}."
            )
            raise InputError(
                "chat_template", detail, "Correct the conversation, or save the model with another template."
            )
        return [Rendered(_encodable(text), answers) for text, answers in reply["rows"]]

    try:
        send({"template": template, "special_tokens": special_tokens, "seconds": SECONDS})
        yield render
    finally:
        process.kill()
        process.communicate()


def _encodable(text: str) -> str:
    """JSON can spell half a surrogate pair, which tokenizers refuse."""
    return text.encode(errors="replace").decode()

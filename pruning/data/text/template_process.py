"""The process that renders a chat template, which comes with an upload. It is run by its path, and imports only Jinja.

Jinja's sandbox keeps a template from reaching Python, but not from looping or filling the memory. Only a process can be
stopped in the middle of that. It reads its settings and then one conversation from each line, and answers on a line.
The environment is the one that transformers documents for chat templates.
"""

import faulthandler
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

_MEMORY_BYTES = 2**30
_MOST_CHARACTERS = 2**25
_SECONDS_A_MESSAGE = 0.05
"""Added to the time allowed, so that a large file may take long but a slow template may not."""
_MARK = "\udfff"
"""Stands where an answer starts or ends. It is half a surrogate pair, so that no text holds it."""

Message = dict[str, Any]
Render = Callable[[list[Message], bool], str]


class Rendered(NamedTuple):
    text: str
    answers: list[tuple[int, int]]
    """The first character of each, and the one after its last."""


class _Generation(Extension):
    """With `{% generation %}`, a template says itself what the model writes."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        mark = nodes.Output([nodes.TemplateData(_MARK)], lineno=next(parser.stream).lineno)
        return [mark, nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True)), mark]


class _Namespace(Namespace):
    """Python would look a name such as `__class__` up on it, outside the sandbox."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not hold {name!r}")
        super().__setitem__(name, value)


def _compile(source: str) -> Template:
    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, indent: int | None = None, **layout: Any) -> str:
        separators, sort_keys = layout.get("separators"), layout.get("sort_keys", False)
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = tojson
    sandbox.globals.update(
        raise_exception=raise_exception,
        strftime_now=lambda form: datetime.now().strftime(form),
        namespace=_Namespace,
        # The class itself has methods that change a mapping.
        dict=lambda *args, **kwargs: dict(*args, **kwargs),
    )
    return sandbox.from_string(source)


def _rows(render: Render, messages: list[Message], turns: list[int]) -> list[Rendered]:
    """The conversation up to its last answer. `turns` are the places of the messages that are scored."""
    pieces = render(messages[: turns[-1] + 1], False).split(_MARK)
    if len(pieces) == 1:
        return list(_turn_by_turn(render, messages, turns))
    has_examples = any(message["role"] == "assistant" for message in messages[: turns[0]])
    unscored = render(messages[: turns[0]], False).count(_MARK) if has_examples else 0
    ends = list(accumulate(map(len, pieces)))[unscored:]
    return [Rendered("".join(pieces), list(zip(ends[::2], ends[1::2], strict=False)))]


def _turn_by_turn(render: Render, messages: list[Message], turns: list[int]) -> Iterator[Rendered]:
    """An answer is what its message adds to the prompt for it.

    Some templates rewrite earlier turns, as by dropping their reasoning. Such an answer gets a row of its own, in which
    it stands as the model would write it.
    """
    row = Rendered("", [])
    for turn in turns:
        text = render(messages[: turn + 1], False)
        prompt = render(messages[:turn], True) if turn else None
        if prompt is None or not text.startswith(prompt):
            prompt = render([*messages[:turn], {"role": "assistant", "content": _MARK}], False)
        answer = len(os.path.commonprefix([prompt, text])), len(text)  # noqa: RUF071 (these are no paths)
        if text.startswith(row.text):
            row = Rendered(text, [*row.answers, answer])
        else:
            yield row
            row = Rendered(text, [answer])
    yield row


def _answer(template: Template, special_tokens: dict[str, str], asked: dict[str, Any]) -> list[Rendered]:
    variables = {**special_tokens, "documents": None, **asked["variables"]}

    def render(messages: list[Message], opens_answer: bool) -> str:
        return template.render({**variables, "messages": messages, "add_generation_prompt": opens_answer})

    rows = _rows(render, asked["messages"], asked["turns"])
    if sum(len(row.text) for row in rows) > _MOST_CHARACTERS:
        raise TemplateError(f"it writes more than {_MOST_CHARACTERS:,} characters")
    return rows


def main() -> None:
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    settings, template = json.loads(input()), None
    allowed = time.process_time() + settings["seconds"]
    for asked in map(json.loads, sys.stdin):
        allowed += _SECONDS_A_MESSAGE * len(asked["messages"])
        # Unlike a signal or a thread of Python's, this also ends a long computation inside C.
        faulthandler.dump_traceback_later(max(allowed - time.process_time(), 0.001), exit=True)
        try:
            template = template or _compile(settings["template"])
            reply: dict[str, Any] = {"rows": _answer(template, settings["special_tokens"], asked)}
        except MemoryError:
            reply = {"error": f"it takes more than {_MEMORY_BYTES // 2**20:,} MB of memory"}
        except Exception as error:  # A template can cause any.
            reply = {"error": str(error)[:300] or type(error).__name__}
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main()

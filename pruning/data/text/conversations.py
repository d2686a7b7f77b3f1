"""Conversations in a table's cells, in the forms of OpenAI, TRL and ShareGPT."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from prunery.errors import InputError
from pruning.data.tables.cells import is_blank

Message = dict[str, Any]
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{.*?['"](role|from)['"]""", re.DOTALL)
_FORM = 'Give a list such as [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}].'


@dataclass(frozen=True)
class Conversation:
    where: str
    messages: list[Message]
    turns: list[int]
    """The places of the answers among the messages."""
    variables: dict[str, Any]
    """What else the template is given, such as `tools`."""


def holds_messages(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(_WRITTEN_OUT.match(cell))
    return isinstance(cell, list) and any(isinstance(each, dict) for each in cell)


def conversation_of(where: str, prompt: Any, completion: Any, tools: Any, settings: Any) -> Conversation:
    """The assistant's turns in `completion` are the answers. Those in `prompt` are examples."""
    given, written = _messages(prompt, "user", where), _messages(completion, "assistant", where)
    turns = [at for at, message in enumerate(written, len(given)) if _is_answer(message)]
    tools, settings = _parsed(tools) or None, _parsed(settings) or {}
    if not isinstance(tools, list | None) or not isinstance(settings, dict):
        detail = f"The tools or chat_template_kwargs on {where} cannot be read."
        raise InputError("data_type", detail, "Give the tools as a list, and chat_template_kwargs as an object.")
    return Conversation(where, given + written, turns, {**_filled(settings), "tools": tools})


def check_is_conversation(cell: Any, where: str) -> None:
    if not (is_blank(cell) or cell == [] or holds_messages(cell)):
        raise _unreadable(where)


def _is_answer(message: Message) -> bool:
    has_content = not is_blank(message.get("content")) or bool(message.get("tool_calls"))
    return message["role"] == "assistant" and has_content


def _messages(cell: Any, role: str, where: str) -> list[Message]:
    """A plain text is one message of `role`."""
    if is_blank(cell):
        return []
    if isinstance(cell, str | int | float) and not holds_messages(cell):
        return [{"role": role, "content": str(cell)}]
    if not isinstance(listed := _parsed(cell), list) or not all(isinstance(each, dict) for each in listed):
        raise _unreadable(where)
    return [_message(_filled(each), where) for each in listed]


def _message(fields: dict[str, Any], where: str) -> Message:
    role, content = fields.get("role", fields.get("from")), fields.get("content", fields.get("value"))
    if not isinstance(role, str):
        raise _unreadable(where)
    if isinstance(content, list):
        content = "".join(_text_of(part, where) for part in content)
    role = _ROLES.get(role.lower(), role.lower())
    if content is None and role != "assistant":
        raise _unreadable(where)
    return fields | _filled({"role": role, "content": content})


def _text_of(part: Any, where: str) -> str:
    """Most templates would print a list of parts as Python does."""
    if not isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
        detail = f"A message on {where} has a part that is not text, such as an image."
        raise InputError("data_type", detail, "The model reads only text: remove such conversations.")
    return text


def _filled(fields: dict[str, Any]) -> dict[str, Any]:
    """Parquet gives every record each key that any has, and templates ask whether a key is there."""
    return {key: value for key, value in fields.items() if value is not None}


def _parsed(cell: Any) -> Any:
    """A CSV holds records written out as JSON, or as Python prints them."""
    for parse in (json.loads, ast.literal_eval) if isinstance(cell, str) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell.strip())
    return cell


def _unreadable(where: str) -> InputError:
    return InputError("data_type", f"The messages on {where} cannot be read.", _FORM)

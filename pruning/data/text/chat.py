"""Conversations, or prompts with completions, for a language model. Only the answers are scored."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import tee
from typing import Any

import numpy as np
from tokenizers import Encoding

from prunery.errors import InputError
from pruning.data.source import DecodeContext, Decoded
from pruning.data.tables.cells import Table, is_number
from pruning.data.tables.columns import Columns
from pruning.data.text.conversations import Conversation, check_is_conversation, conversation_of, holds_messages
from pruning.data.text.template_process import Rendered
from pruning.data.text.templates import chat_renderer
from pruning.data.text.tokens import TextEncoder, Tokens

_MESSAGES_NAMES = ("messages", "conversations", "conversation")
_COMPLETION_NAMES = ("completion", "response", "chosen")


def decode_chat(table: Table, columns: Columns, encoder: TextEncoder, context: DecodeContext) -> Decoded | None:
    """None unless the model continues text, and the table has messages, or prompts and completions."""
    if not encoder.predicts_tokens or not (found := _chat_columns(columns, context)) or not encoder.is_causal:
        return None
    (prompt, completion), settings = found, context.preprocessing
    used = [completion] if prompt is None else [prompt, completion]
    if not settings.chat_template and any(holds_messages(cell) for place in used for cell in columns.samples[place]):
        raise _no_template(table.title)
    how = "rendered by the model's chat template" if settings.chat_template else "joined, as there is no chat template"
    context.say(f"{table.title}: input {columns.listed(used)}, {how}; the answers are scored")
    template = settings.chat_template
    with chat_renderer(template, settings.special_tokens) if template else nullcontext(_joined) as render:
        return _store(table.title, _conversations(table, columns, prompt, completion), render, encoder, context)


def _chat_columns(columns: Columns, context: DecodeContext) -> tuple[int | None, int] | None:
    """That of the prompts, if there is one, and the one that holds the answers."""

    def named(*names: str) -> list[int]:
        return [columns.named(name) for name in names if name in columns.names]

    options = context.options
    inputs = [columns.named(name) for name in options.input_columns or ()]
    if options.label_column:
        label, prompts = columns.named(options.label_column), inputs or named("prompt")
        if len(prompts) == 1 and not all(map(is_number, columns.samples[label])):
            return prompts[0], label
    if len(inputs) > 1:
        return (inputs[0], inputs[1]) if len(inputs) == 2 else None
    prompts, completions = named("prompt"), named(*_COMPLETION_NAMES)
    if prompts and completions and inputs in ([], prompts) and (inputs or not named(*_MESSAGES_NAMES)):
        return prompts[0], completions[0]
    listed = (at for at in inputs or named(*_MESSAGES_NAMES) if any(map(holds_messages, columns.samples[at])))
    return next(((None, place) for place in listed), None)


def _conversations(table: Table, columns: Columns, prompt: int | None, completion: int) -> Iterator[Conversation]:
    extras = [columns.named(name) if name in columns.names else None for name in ("tools", "chattemplatekwargs")]
    for where, cells in table.rows():
        if prompt is None:
            check_is_conversation(cells[completion], where)
        parts: list[Any] = [None if place is None else cells[place] for place in (prompt, completion, *extras)]
        yield conversation_of(where, *parts)


def _joined(conversation: Conversation) -> list[Rendered]:
    if len(conversation.messages) > 2:
        raise _no_template(conversation.where)
    *prompt, completion = (str(message.get("content", "")) for message in conversation.messages)
    text = "".join([*prompt, completion])
    return [Rendered(text, [(len(text) - len(completion), len(text))])]


def _store(
    title: str,
    conversations: Iterator[Conversation],
    render: Callable[[Conversation], list[Rendered]],
    encoder: TextEncoder,
    context: DecodeContext,
) -> Decoded:
    unanswered, cut, lost = list[str](), dict[str, None](), dict[str, None]()

    def rendered() -> Iterator[tuple[int, str, Rendered]]:
        for number, conversation in enumerate(conversations):
            if conversation.turns:
                yield from ((number, conversation.where, row) for row in render(conversation))
            else:
                unanswered.append(conversation.where)

    ahead, behind = tee(rendered())
    # A template writes the opening token itself.
    tokenized = encoder.tokenize(((row.text,) for _, _, row in ahead), special=not context.preprocessing.chat_template)
    with context.writer(np.bool_) as answers, context.writer(np.uint32) as groups:

        def answered() -> Iterator[Encoding]:
            for tokens, (number, where, row) in zip(tokenized, behind, strict=True):
                predicts_answer = np.append(_in_answers(tokens, row)[1:], False)
                if tokens.encoding.overflowing:
                    (cut if predicts_answer.any() else lost)[where] = None
                elif not predicts_answer.any():
                    unanswered.append(where)
                if predicts_answer.any():
                    answers.append(predicts_answer)
                    groups.append(np.array(number))
                    yield tokens.encoding

        feeds = encoder.store(answered())
    limit = f"max_length ({encoder.max_length:,} tokens)"
    if not feeds[0].column.rows:
        if lost:
            raise InputError("data_empty", f"No answer in {title} lies within {limit}.", "Raise max_length.")
        remedy = "Give each conversation an assistant's message, or each prompt a completion."
        raise InputError("data_empty", f"{title} holds no answer to score.", remedy)
    for places, what in (
        (unanswered, "have no answer and were left out"),
        (lost, f"have answers beyond {limit}, which were left out"),
        (cut, f"were cut to {limit}"),
    ):
        if places:
            context.warn(f"{len(places):,} conversations {what}, the first on {next(iter(places))}.")
    return Decoded(title=title, feeds=feeds, answers=answers.finish(), groups=groups.finish())


def _in_answers(tokens: Tokens, row: Rendered) -> np.ndarray:
    """For each token, whether any of its characters is in an answer."""
    starts, ends = np.array([place or (0, 0) for place in tokens.offsets], int).reshape(-1, 2).T[:, :, None]
    firsts, lasts = np.array(row.answers, int).reshape(-1, 2).T
    # Some tokenizers trim the offsets of a token of spaces down to its end.
    return ((ends > firsts) & (np.minimum(starts, ends - 1) < lasts)).any(1)


def _no_template(where: str) -> InputError:
    remedy = (
        "Use the model's instruct variant, or save it with a chat_template (in preprocessing.json for a .pt2). "
        "Or give prompt and completion as plain texts."
    )
    return InputError("no_chat_template", f"There are messages in {where}, but the model has no chat template.", remedy)

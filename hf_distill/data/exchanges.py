"""The columns of a language model's data: texts, prompts and completions, or chats."""

import json
from typing import Any, Self

from hf_distill.data.cells import as_string, is_blank, unpacked
from hf_distill.data.columns import find_texts, first_named, named_column, plain
from hf_distill.data.inputs import Columns, as_it_is
from hf_distill.data.table import Row, Table
from hf_distill.errors import DistillError, listed
from hf_distill.exchanges import ASSISTANT, PROMPT, REPLY, TEXT, Exchange, is_message
from hf_distill.texts import Input, Text

CHAT_NAMES = ("messages", "conversations", "conversation", "chat")
PROMPT_NAMES = ("prompt", "source", "src", "input", "instruction", "question", "context", "article", "document")
COMPLETION_NAMES = ("completion", "response", "summary", "tgt", "target", "output", "answer", "highlights")
AFTER_A_TEXT = COMPLETION_NAMES[:3]
"""Beside a column named text, the other names may as well be a classifier's labels."""


class ExchangeColumns(Columns):
    @classmethod
    def passages(cls, value: Text) -> tuple[str, ...]:
        return Exchange(*value)[:2]

    @classmethod
    def added_beside(cls, example: Text, value: Text) -> Text:
        """A plain text stays one only among such. Anything else is left for the teacher to complete."""
        added = Exchange(*value)
        if added.form == TEXT == Exchange(*example).form:
            return value
        return tuple(Exchange(added.prompt, form=REPLY if added.is_chat else PROMPT))

    @classmethod
    def find(cls, table: Table, text: str | None = None, pair: str | None = None, label: str | None = None) -> Self:
        if not text and (chat := first_named(table.columns, CHAT_NAMES)):
            return cls((chat,))
        prompts = [text] if text else [column for column in table.columns if plain(column) in PROMPT_NAMES]
        if not text and (whole := first_named(table.columns, ("text",))) and not first_named(prompts, ("prompt",)):
            prompts = [whole]
        is_text = bool(prompts) and plain(prompts[0]) == "text"
        pair = pair or first_named(table.columns, AFTER_A_TEXT if is_text else COMPLETION_NAMES)
        prompts = [chosen] if (chosen := first_named(prompts, ("prompt",))) else prompts
        if len(prompts) > 1:
            raise DistillError(
                f"The prompts of {table.name} could be in {listed(prompts)}. Join those in one column named prompt, "
                "or name one with --text_column."
            )
        first = named_column(table, prompts[0], "text_column") if prompts else find_texts(table, None, pair)[0]
        return cls((first, named_column(table, pair, "text_pair_column")) if pair and pair != first else (first,))

    def read(self, row: Row) -> Input:
        first, second = (*map(row.get, self.texts), None)[:2]
        if is_blank(first) or unpacked(first) == []:
            return ""
        if is_chat(first):
            answer = (
                [{"role": ASSISTANT, "content": text}] if not is_chat(second) and (text := as_string(second)) else []
            )
            messages = [*unpacked(first), *(unpacked(second) if is_chat(second) else answer)]
            exchange = Exchange.of_chat(messages, REPLY) if len(self.texts) > 1 else Exchange.of_chat(messages)
        elif plain(self.texts[0]) in CHAT_NAMES:
            raise DistillError(f"Cannot read the chat {first!r:.60}. Give a list of dicts of 'role' and 'content'.")
        elif len(self.texts) > 1 or plain(self.texts[0]) in PROMPT_NAMES:
            exchange = Exchange(_with_its_spaces(first), _with_its_spaces(second), PROMPT)
        else:
            exchange = Exchange(as_string(first), form=TEXT)
        cell = row.get(self.soft_label) if self.soft_label else None
        return tuple(exchange._replace(soft_label="" if is_blank(cell) else json.dumps(unpacked(cell))))

    def __str__(self) -> str:
        if len(self.texts) > 1:
            return f"prompts from {self.texts[0]!r} and completions from {self.texts[1]!r}"
        name = plain(self.texts[0])
        kind = "chats" if name in CHAT_NAMES else "prompts" if name in PROMPT_NAMES else "texts"
        return f"{kind} from {self.texts[0]!r}"


def is_chat(cell: Any) -> bool:
    return isinstance(messages := unpacked(cell), list) and bool(messages) and is_message(messages[0])


def _with_its_spaces(cell: Any) -> str:
    """A line ends as the model knows it, whichever system saved the file."""
    return as_it_is(cell).replace("\r\n", "\n")

"""What a language model learns from in one row: a text, a prompt and its completion, or a chat."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from hf_distill.errors import DistillError
from hf_distill.limits import check_text

TEXT, PROMPT, CHAT, REPLY = "text", "prompt", "chat", "reply"
"""All of a text is scored, and the completion of a prompt. So is each answer of a chat, or a reply's last."""
ASSISTANT = "assistant"
SHAREGPT_ROLES = {"human": "user", "gpt": ASSISTANT}


class Exchange(NamedTuple):
    """All its parts are strings, so that it is stored like any other input. A chat's are JSON."""

    prompt: str
    completion: str = ""
    form: str = PROMPT
    unfinished: str = ""
    """Not empty if the completion was cut short, so that no end may be taught after it."""
    soft_label: str = ""

    @classmethod
    def of_chat(cls, messages: Any, form: str = CHAT) -> Exchange:
        if not (isinstance(messages, Sequence) and messages):
            raise DistillError(f"Cannot read the chat {messages!r:.60}. Give a list of dicts of 'role' and 'content'.")
        *before, last = checked = list(map(_message, messages))
        is_answered = bool(before) and last["role"] == ASSISTANT
        return cls(_as_json(before), _as_json(last), form) if is_answered else cls(_as_json(checked), "", form)

    @property
    def is_chat(self) -> bool:
        return self.form in (CHAT, REPLY)

    @property
    def is_whole(self) -> bool:
        """Whether it has anything to score."""
        return self.form == TEXT or bool(self.completion)

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [*json.loads(self.prompt), *([json.loads(self.completion)] if self.completion else [])]

    @property
    def opening(self) -> Exchange:
        """What a model is to go on from. Of a plain text, that is the first quarter."""
        if self.form != TEXT:
            return Exchange(self.prompt, form=self.form)
        start = self.prompt[: len(self.prompt) // 4 + 1]
        return Exchange(start.rpartition(" ")[0].rstrip() or start)

    @property
    def as_prompt(self) -> Exchange:
        """For an encoder, to which a text is never more than a prompt."""
        return self._replace(form=PROMPT) if self.form == TEXT else self

    def completed(self, text: str, ended: bool) -> Exchange:
        completion = _as_json({"role": ASSISTANT, "content": text}) if self.is_chat else text
        return self.opening._replace(completion=completion, unfinished="" if ended else "yes")

    def in_words(self) -> tuple[str, ...]:
        if self.is_chat:
            return tuple(f"{each['role']}: {each.get('content', '')}" for each in self.messages)
        return tuple(filter(None, self[:2]))


def is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and ("role" in value or "from" in value)


def _message(value: Any) -> dict[str, Any]:
    if is_message(value) and "role" not in value:
        value = {"role": SHAREGPT_ROLES.get(value["from"], value["from"]), "content": value.get("value")}
    # Arrow gives every message all the keys, with None for those that it lacks.
    message = {key: each for key, each in value.items() if each is not None} if is_message(value) else {}
    if not (isinstance(message.get("role"), str) and message.keys() & {"content", "tool_calls"}):
        raise DistillError(f"Cannot read the message {value!r:.60}. Give it a 'role' and a 'content'.")
    return message | {"role": message["role"].strip().lower()}


def _as_json(value: Any) -> str:
    return check_text(json.dumps(value, ensure_ascii=False, default=list))

"""Rendering a chat with a model's template, as transformers does, but without it."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from typing import Any

from hf_distill.errors import DistillError, first_line

DATE_IN_TRAINING = "2025-01-01"
"""Some chat templates write today's date, with which a job would have other rows when it is resumed tomorrow."""


def render(settings: Mapping[str, Any], messages: Sequence[Any], add_generation_prompt: bool) -> str:
    if not settings["chat_template"]:
        raise DistillError(
            "These are chat messages, and the model's tokenizer has no chat template. Use a chat model, set the "
            "tokenizer's chat_template, or give prompts as plain text."
        )
    template = _compiled(settings["chat_template"])
    now = datetime.fromisoformat(settings["date"]) if "date" in settings else datetime.now()
    known = {"tools": None, "documents": None, "strftime_now": now.strftime, **settings["special_tokens"]}
    try:
        return template.render(messages=messages, add_generation_prompt=add_generation_prompt, **known)
    except Exception as error:  # a template is the model's code, and may raise anything
        raise DistillError(f"The model's chat template refuses a chat: {first_line(error)} Mend the chat.") from error


@cache
def _compiled(source: str) -> Any:
    try:
        from jinja2.ext import Extension
        from jinja2.sandbox import ImmutableSandboxedEnvironment
    except ImportError as error:
        raise DistillError("A chat template needs Jinja. Run `pip install jinja2`.") from error

    class Generation(Extension):
        """Some templates mark the assistant's text with this block."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, "jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    return environment.from_string(source, {"raise_exception": _refuse})


def _refuse(message: str) -> None:
    raise ValueError(message)

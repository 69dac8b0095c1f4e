"""Recognizes a turn that has no answer left, because the template does not render its tool calls.

As a target, such a turn would teach the model to answer with nothing."""

import re

from conversation import Message
from spellings import Spellings

WORD = re.compile(r"[A-Za-z0-9]+")


def is_blank(content: str | list[dict[str, str]] | None) -> bool:
    if isinstance(content, list):
        return not any(part.get("text", "").strip() for part in content)
    return not content or content.isspace()


def has_id(call: Message, text: str) -> bool:
    """Kimi's template writes a call's id, and not its name."""
    return isinstance(call.get("id"), str) and len(call["id"]) > 3 and call["id"] in text


def is_emptied(message: Message, turn: str, added: Spellings) -> bool:
    """A template may escape a function's name, so only the name's words are looked for. Added
    tokens are passed over, since <|end_of_text|> has words too."""
    if "tool_calls" not in message or not is_blank(message.get("content")):
        return False
    rest = "".join(unit for unit in added.split(turn) if unit not in added)
    if any(has_id(call, rest) for call in message["tool_calls"]):
        return False
    names = (call.get("function", call)["name"] for call in message["tool_calls"])
    return is_blank(rest) or not any(
        all(word in rest for word in WORD.findall(name)) for name in names
    )

"""Separates a rendered conversation into the template's own text and the messages' texts.

The conversation is rendered again with a placeholder for each text. Turns are searched for only in
that skeleton, so nothing that a message quotes can be taken for a header. A skeleton is used only
if filling in its placeholders gives the real text."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from enum import Enum
from typing import Any, NamedTuple

from conversation import REASONING_KEYS, SYSTEM_ROLES, Conversation, Message, is_parts

PLACEHOLDER = re.compile(r"~@(\d{5,})@~")
HARMLESS = re.compile(r"[\w .,/()'-]*")  # text that cannot hold a header or a special token
ID_KEYS = ("id", "tool_call_id")
NO_MESSAGE = -1


class Method(Enum):
    """The ways to mark the texts, from the fastest to the one that disturbs a template least."""

    REPLACE = 1  # conversations of one shape share a skeleton
    BRACKET = 2  # the texts stay, between brackets, so the template may escape or edit them
    BRACKET_AROUND_MARKERS = 3  # the template also sees blank and equal texts, and all markers


# For one text: the index of its message, or NO_MESSAGE for tools and documents; and whether it is
# a label, that is a name or an id, which templates repeat in other messages.
Slot = tuple[int, bool]


class Skeleton(NamedTuple):
    """Text number slots[i] stands between literals[i] and literals[i + 1]."""

    literals: list[str]
    slots: list[int]


class Masker:
    """Makes a copy of a conversation with its texts marked, and lists those texts."""

    def __init__(self, method: Method, markers: re.Pattern[str], text: str) -> None:
        self._method, self._markers = method, markers
        self.texts: list[str] = []
        self.slots: list[Slot] = []
        self.exposed: list[tuple[int, str]] = []  # the copies of other roles' texts with markers
        self._ids: dict[str, str] = {}
        self._twins: dict[int, list[int]] = {}  # a text's number, and those that share its mark
        self._bracket = self._rendered = ""
        if method is not Method.REPLACE:
            used = set(re.findall(r"~(\d+)@", text))
            self._bracket = next(f"~{n}@" for n in range(len(used) + 1) if str(n) not in used)

    def _mark(self, text: str, message: int, is_label: bool = False) -> str:
        number = len(self.texts)
        self.texts.append(text)
        self.slots.append((message, is_label))
        if not self._bracket:
            return f"~@{number:05}@~"
        core = text.strip()
        lead = text[: len(text) - len(text.lstrip())]
        return (
            f"{lead}{self._bracket}{number}({core}{self._bracket}){text[len(lead) + len(core) :]}"
        )

    def _text(self, text: str, message: int, role: str) -> str:
        shows_all = self._method is Method.BRACKET_AROUND_MARKERS
        if not text or text.isspace():
            # A placeholder shows where a blank message is, but templates often test for blanks.
            keep = shows_all or role == "assistant" or (role in SYSTEM_ROLES and message == 0)
            return text if keep else self._mark(text, message)
        if not (shows_all or role == "assistant") or not self._markers.search(text):
            return self._mark(text, message)
        pieces = self._markers.split(text)
        for index in range(0, len(pieces), 2):
            piece, core = pieces[index], pieces[index].strip()
            if core:
                lead, _, trail = piece.partition(core)
                pieces[index] = lead + self._mark(core, message) + trail
        copy = "".join(pieces)
        if role != "assistant":
            self.exposed.append((message, copy))
        return copy

    def _label(self, text: str, message: int, is_id: bool) -> str:
        if self._bracket and HARMLESS.fullmatch(text):
            return text
        if is_id and HARMLESS.fullmatch(text):  # templates match a reply to its call by the id
            if text not in self._ids:
                self._ids[text] = self._mark(text, NO_MESSAGE, is_label=True)
            return self._ids[text]
        return self._mark(text, message, is_label=True)

    def _data(self, value: Any, message: int, every_string: bool) -> Any:
        """Marks a JSON value's strings. Harmless keys stay, and so may harmless values."""
        if isinstance(value, str):
            stays = not value or (not every_string and HARMLESS.fullmatch(value))
            return value if stays else self._mark(value, message)
        if isinstance(value, list):
            return [self._data(item, message, every_string) for item in value]
        if isinstance(value, dict):
            return {
                self._data(key, message, False): self._data(item, message, every_string)
                for key, item in value.items()
            }
        return value

    def _field(self, key: str, value: Any, message: int, role: str) -> Any:
        if isinstance(value, str):
            if key in ("content", "text", *REASONING_KEYS):
                return self._text(value, message, role)
            if value and (key in ID_KEYS or key == "name"):
                return self._label(value, message, key in ID_KEYS)
        elif key == "function" and isinstance(value, dict):
            return self._fields(value, message, role)
        elif (key == "content" and is_parts(value)) or (
            key == "tool_calls" and isinstance(value, list)
        ):
            return [self._fields(item, message, role) for item in value]
        return self._data(value, message, key in ("content", "arguments"))

    def _fields(self, fields: dict[str, Any], message: int, role: str) -> dict[str, Any]:
        return {key: self._field(key, value, message, role) for key, value in fields.items()}

    def _keep_equal(self, messages: list[Message], copies: list[Message]) -> None:
        """Gives equal questions equal copies, because Mistral's templates compare them."""
        numbers: list[list[int]] = [[] for _ in messages]
        for number, (message, _) in enumerate(self.slots):
            if message != NO_MESSAGE:
                numbers[message].append(number)
        firsts: dict[str, int] = {}
        for index, fields in enumerate(messages):
            if (
                fields["role"] == "user"
                and (first := firsts.setdefault(repr(fields), index)) < index
            ):
                copies[index] = copies[first]
                for shared, own in zip(numbers[first], numbers[index], strict=False):
                    self._twins.setdefault(shared, [shared]).append(own)

    def conversation(self, chat: Conversation) -> Conversation:
        copies = []
        for index, message in enumerate(chat.messages):
            role, content = message["role"], message.get("content")
            if len(message) == 2 and type(content) is str:
                copies.append({**message, "content": self._text(content, index, role)})
            else:
                copies.append(self._fields(message, index, role))
        if self._method is Method.BRACKET_AROUND_MARKERS:
            self._keep_equal(chat.messages, copies)
        variables = dict(chat.variables)
        for name in ("tools", "documents"):
            if name in variables:
                variables[name] = self._data(variables[name], NO_MESSAGE, every_string=False)
        return chat._replace(messages=copies, variables=variables)

    def parse(self, rendered: str) -> tuple[Skeleton, list[str]] | None:
        """Splits the copy's text. With brackets, also returns the text that was in each pair."""
        self._rendered = rendered
        if self._bracket:
            pattern = f"{self._bracket}(\\d+)\\((.*?){self._bracket}\\)"
            pieces = re.split(pattern, rendered, flags=re.DOTALL)
            step = 3
        else:
            pieces, step = PLACEHOLDER.split(rendered), 2
        slots = [int(number) for number in pieces[1::step]]
        if any(slot >= len(self.texts) for slot in slots):
            return None
        if self._twins:
            counts = Counter(slots)
            if any(counts[shared] not in (0, len(twins)) for shared, twins in self._twins.items()):
                return None
            order = {shared: iter(twins) for shared, twins in self._twins.items()}
            slots = [next(order[slot]) if slot in order else slot for slot in slots]
        return Skeleton(pieces[::step], slots), pieces[2::3] if self._bracket else []

    def skeleton_of(self, copy: str) -> list[str]:
        """The literals of one marked string."""
        return re.split(f"{self._bracket}\\d+\\(.*?{self._bracket}\\)", copy, flags=re.DOTALL)

    def locate(self, copy: str) -> tuple[int, int] | None:
        """Where one marked string is in the real text, if it was rendered once and unchanged."""
        copy = copy.strip()
        if self._rendered.count(copy) != 1:
            return None
        brackets = re.compile(f"{self._bracket}(\\d+\\(|\\))")
        begin = len(brackets.sub("", self._rendered.partition(copy)[0]))
        return begin, begin + len(brackets.sub("", copy))


def renderings(text: str) -> Iterator[str]:
    """The usual things that a template makes of a text, other than copying it."""
    yield from (text.strip(), text.lstrip("\n"), text.strip("\n"), text.lstrip(), text.rstrip())
    yield json.dumps(text, ensure_ascii=False)[1:-1]


def align(skeleton: Skeleton, texts: list[str], real: str) -> list[int] | None:
    """The offset of each literal in the real text, or None if the skeleton does not fit it."""
    literals = skeleton.literals
    if not real.startswith(literals[0]):
        return None
    offsets, at = [0], len(literals[0])
    for index, slot in enumerate(skeleton.slots, 1):
        text, literal = texts[slot], literals[index]
        if not (real.startswith(text, at) and real.startswith(literal, at + len(text))):
            for text in renderings(texts[slot]):
                if real.startswith(text + literal, at):
                    break
            else:
                return None
        at += len(text)
        offsets.append(at)
        at += len(literal)
    return offsets if at == len(real) else None

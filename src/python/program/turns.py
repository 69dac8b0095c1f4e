"""Locates the assistant's turns in a skeleton, in which each text is one character."""

from bisect import bisect_left
from typing import NamedTuple

from conversation import STANDARD_ROLES, SYSTEM_ROLES, Message
from frames import InputError
from sandbox import OTHER_TEMPLATE
from skeleton import NO_MESSAGE, Skeleton, Slot
from turn_syntax import Header, TurnSyntax

TEXT = "\0"


class Entry(NamedTuple):
    """A message as the template shows it."""

    message: int
    role: str
    anchors: list[int]  # the positions of its texts
    calls: bool = False
    resumes: bool = False  # it is the rest of a message, after the replies to its calls


class Span(NamedTuple):
    message: int
    begin: int
    end: int
    add_end: bool


class Turn(NamedTuple):
    """A span from offset `begin` in the skeleton's literal `first` to `end` in literal `last`."""

    message: int
    first: int
    begin: int
    last: int
    end: int
    add_end: bool


def refusal(entry: Entry, what: str) -> InputError:
    return InputError(
        f"cannot tell where the chat template {what} message {entry.message + 1}, so its targets "
        f"are unknown; change the conversation, or {OTHER_TEMPLATE}"
    )


def shown_entries(
    messages: list[Message], slots: list[Slot], placed: list[tuple[int, int]]
) -> list[Entry]:
    """The messages that the template does not drop. `placed` pairs positions with slots."""
    anchors: list[list[int]] = [[] for _ in messages]
    labels = set()
    for position, slot in placed:
        message, is_label = slots[slot]
        if message == NO_MESSAGE or slot in labels:
            continue
        if is_label:
            labels.add(slot)
        if not is_label or "tool_calls" in messages[message]:
            anchors[message].append(position)
    has_text = {message for message, is_label in slots if not is_label}
    entries = []
    for index, fields in enumerate(messages):
        role = fields["role"]
        if anchors[index] or role == "assistant" or index not in has_text:
            entries.append(Entry(index, role, anchors[index], "tool_calls" in fields))
        elif role == "user" or role not in STANDARD_ROLES:
            raise InputError(
                f"the chat template drops message {index + 1}, whose role is {role!r}; use the "
                f"roles system, user, assistant and tool, or {OTHER_TEMPLATE}"
            )
    return entries


def in_text_order(entries: list[Entry]) -> list[Entry]:
    """Leaves out the system messages that the template moves, and splits a turn whose content the
    template writes after the replies to its calls, as Gemma 4's does."""
    ordered: list[Entry] = []
    deferred: list[Entry] = []
    previous = -1
    for index, entry in enumerate(entries):
        later = (entries[i] for i in range(index + 1, len(entries)))
        if entry.role != "tool":
            ordered += deferred
            deferred = []
        if entry.role in SYSTEM_ROLES:
            following = next((each.anchors[0] for each in later if each.anchors), float("inf"))
            if (
                not entry.anchors
                or not previous < entry.anchors[0] <= entry.anchors[-1] < following
            ):
                continue
        elif (
            entry.calls and (reply := next(later, None)) and reply.role == "tool" and reply.anchors
        ):
            split = bisect_left(entry.anchors, reply.anchors[0])
            if split < len(entry.anchors):
                deferred = [Entry(entry.message, entry.role, entry.anchors[split:], resumes=True)]
                entry = entry._replace(anchors=entry.anchors[:split])
        ordered.append(entry)
        previous = max([previous, *entry.anchors])
    return ordered + deferred


class Locator:
    """Walks through the messages. A turn lies between the texts of its neighbours."""

    def __init__(self, syntax: TurnSyntax, text: str, entries: list[Entry]) -> None:
        self._syntax, self._text, self._entries = syntax, text, entries
        self._limits = [len(text)] * (len(entries) + 1)  # the first text from each entry on
        for index in reversed(range(len(entries))):
            self._limits[index] = min([self._limits[index + 1], *entries[index].anchors])

    def _last_token(self, text: str) -> str:
        """The text from its last added token on."""
        starts = [begin for begin, _ in self._syntax.vocabulary.added.find(text, 0, len(text))]
        return text[max(starts, default=0) :]

    def _after_header(self, header: Header | None, low: int, high: int) -> int | None:
        if header is None:
            return None
        wanted = header.text
        if header.closes and self._text.find(wanted, low, high) < 0:
            wanted = self._last_token(wanted)  # how a tool's reply closes can depend on its type
        found = self._text.find(wanted, low, high)
        if found < 0:
            return None
        end = found + len(wanted)
        present = (each for each in header.extensions if self._text.startswith(each, end, high))
        return end + len(next(present, ""))

    def _begin_after_message(self, index: int, low: int, high: int) -> int | None:
        """The begin of a turn that follows a user's or a tool's message."""
        entry, before = self._entries[index], self._entries[index - 1]
        usual = self._syntax.header("user")
        header = self._syntax.header(before.role) or usual
        if header and header.closes and not before.anchors:
            # Several messages may close alike, and no text shows where the last of them is.
            is_alone = index < 2 or self._entries[index - 2].role != before.role
            if not header.text.strip() or not (is_alone or entry.anchors):
                return None
            if not is_alone:
                low = max(low, self._text.rfind(self._last_token(header.text), low, high))
        begin = self._after_header(header, low, high)
        if usual is None or usual is header:
            return begin
        if begin is None or (not usual.closes and self._text.startswith(usual.text, begin)):
            begin = self._after_header(usual, begin or low, high)
        return high if begin is None and entry.resumes else begin

    def _begin_without_header(self, index: int, low: int, high: int) -> int | None:
        """Some templates write a header only after a user's message."""
        entry, vocabulary = self._entries[index], self._syntax.vocabulary
        if index and self._entries[index - 1].role == "assistant":
            return low if self._syntax.continues_turns() else None
        units = vocabulary.added.split(self._text[low:high])
        only_tokens = all(unit.isspace() or unit in vocabulary.special for unit in units)
        return high if only_tokens and entry.anchors and not entry.calls else None

    def _begin(self, index: int, low: int, previous_end: int) -> int:
        high = self._limits[index]
        if index and self._entries[index - 1].role not in ("assistant", *SYSTEM_ROLES):
            begin = self._begin_after_message(index, max(low, previous_end), high)
        else:
            begin = self._after_header(self._syntax.header("user"), low, high)
            if begin is None:
                begin = self._begin_without_header(index, max(low, previous_end), high)
        if begin is None:
            raise refusal(self._entries[index], "begins")
        return max(begin, previous_end)

    def _end(self, index: int, begin: int) -> tuple[int, bool, int]:
        """The turn's end, whether it needs an EOS token, and where the next header may start."""
        entry, high = self._entries[index], self._limits[index + 1]
        low = entry.anchors[-1] + 1 if entry.anchors else begin
        role = self._entries[index + 1].role if index + 1 < len(self._entries) else None
        ending = self._syntax.ending(entry.calls, role)
        if ending and ending.is_token and self._text.find(ending.text, low, high) < 0:
            # The template can end a turn by a message that follows, even if it drops that message.
            inner = self._syntax.ending(entry.calls, "user")
            ending = inner if inner and inner.is_token and inner.is_own else ending
        if ending is None or low > high:
            raise refusal(entry, "ends")
        is_merged = role == "assistant" and self._syntax.continues_turns()
        is_first = (
            ending.is_token or (role and ending.text.strip()) or (is_merged and not entry.calls)
        )
        found = (self._text.find if is_first else self._text.rfind)(ending.text, low, high)
        if ending.is_token and found >= 0:
            end = found + len(ending.text)
            return end, False, end if ending.is_own else found
        stops = self._syntax.vocabulary.stop.find(self._text, low, high if found < 0 else found)
        if stop := next(stops, None):  # the template ends this turn with another token
            return stop[1], False, stop[0]
        if found < 0:
            raise refusal(entry, "ends")
        return found, not is_merged, found

    def spans(self) -> list[Span]:
        spans, low, end = [], 0, 0
        for index, entry in enumerate(self._entries):
            if entry.role == "assistant":
                begin = self._begin(index, low, end)
                end, add_end, low = self._end(index, begin)
                spans.append(Span(entry.message, begin, end, add_end))
            elif entry.anchors:
                low = max(low, entry.anchors[-1] + 1)
        return spans


def locate_turns(
    syntax: TurnSyntax, skeleton: Skeleton, slots: list[Slot], messages: list[Message]
) -> list[Turn]:
    positions, at = [], -1
    for literal in skeleton.literals[:-1]:
        at += len(literal) + 1
        positions.append(at)
    entries = shown_entries(messages, slots, list(zip(positions, skeleton.slots, strict=True)))
    spans = Locator(syntax, TEXT.join(skeleton.literals), in_text_order(entries)).spans()

    def place(position: int) -> tuple[int, int]:
        literal = bisect_left(positions, position)
        return literal, position - (positions[literal - 1] + 1 if literal else 0)

    turns = []
    for span in spans:
        (first, begin), (last, end) = place(span.begin), place(span.end)
        for slot in skeleton.slots[first:last]:
            message, is_label = slots[slot]
            if message != span.message and not is_label:
                raise refusal(Entry(span.message, "assistant", []), "ends")
        turns.append(Turn(span.message, first, begin, last, end, span.add_end))
    return turns

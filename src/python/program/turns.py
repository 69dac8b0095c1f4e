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
                deferred = [Entry(entry.message, entry.role, entry.anchors[split:])]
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

    def _after_header(self, header: Header | None, low: int, high: int) -> int | None:
        if header is None:
            return None
        wanted = header.text
        found = self._text.find(wanted, low, high)
        if found < 0 and header.closes:  # how a tool's reply closes can depend on its type
            added = self._syntax.vocabulary.added
            starts = [begin for begin, _ in added.find(wanted, 0, len(wanted))]
            wanted = wanted[max(starts, default=0) :]
            found = self._text.find(wanted, low, high)
        if found < 0:
            return None
        end = found + len(wanted)
        return end + next(
            (len(x) for x in header.extensions if self._text.startswith(x, end, high)), 0
        )

    def _begin(self, index: int, low: int, previous_end: int) -> int:
        entry, high = self._entries[index], self._limits[index]
        before = self._entries[index - 1] if index else None
        usual = self._syntax.header("user")
        if before is not None and before.role not in ("assistant", *SYSTEM_ROLES):
            header = self._syntax.header(before.role) or usual
            if header and header.closes and not before.anchors:
                follows_turn = index < 2 or self._entries[index - 2].role != before.role
                if not (follows_turn and header.text.strip()):
                    raise refusal(entry, "begins")
                low = max(low, previous_end)
            begin = self._after_header(header, low, high)
            if (
                usual
                and header is not usual
                and (begin is None or self._text.startswith(usual.text, begin))
            ):
                begin = self._after_header(usual, begin or low, high)
        else:
            begin = self._after_header(usual, low, high)
            if begin is None and usual is not None:
                begin = self._begin_without_header(entry, max(low, previous_end), high, before)
        if begin is None:
            raise refusal(entry, "begins")
        return max(begin, previous_end)

    def _begin_without_header(
        self, entry: Entry, low: int, high: int, before: Entry | None
    ) -> int | None:
        """Some templates write a header only after a user's message."""
        if before is not None and before.role == "assistant":
            return low if self._syntax.continues_turns() else None
        units = self._syntax.vocabulary.added.split(self._text[low:high])
        only_tokens = all(
            unit.isspace() or unit in self._syntax.vocabulary.special for unit in units
        )
        return high if only_tokens and entry.anchors and not entry.calls else None

    def _end(self, index: int, begin: int) -> tuple[int, bool, int]:
        """The turn's end, whether it needs an EOS token, and where the next header may start."""
        entry, high = self._entries[index], self._limits[index + 1]
        low = entry.anchors[-1] + 1 if entry.anchors else begin
        role = self._entries[index + 1].role if index + 1 < len(self._entries) else None
        ending = self._syntax.ending(entry.calls, role)
        if ending is None or low > high:
            raise refusal(entry, "ends")
        if ending.is_token:
            found = self._text.find(ending.text, low, high)
            if found >= 0:
                end = found + len(ending.text)
                return end, False, found if role == "assistant" and not ending.is_own else end
        else:
            search = self._text.find if role and ending.text.strip() else self._text.rfind
            found = search(ending.text, low, high)
        for start, end in self._syntax.vocabulary.stop.find(
            self._text, low, high if found < 0 else found
        ):
            return end, False, start  # the template ends this turn with another stop token
        if found < 0:
            raise refusal(entry, "ends")
        return found, not (role == "assistant" and self._syntax.continues_turns()), found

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

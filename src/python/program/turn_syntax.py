"""Learns the text with which a template begins and ends an assistant turn."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from conversation import Message
from probes import (
    AFTER,
    ANSWER,
    ARGUMENT,
    BEFORE,
    CALL_ID,
    EARLIER,
    MARK,
    NAME,
    QUESTION,
    THOUGHT,
    Prober,
    call,
    leading_to,
    say,
)
from sandbox import THINK_TAGS
from spellings import Vocabulary


class Header(NamedTuple):
    """What stands between a message's text and the assistant's turn."""

    text: str  # precedes every turn
    extensions: list[str]  # may follow it in the generation prompt, such as <think>; longest first
    closes: bool  # the text is only the end of the message before, such as [/INST]


class Ending(NamedTuple):
    """What ends a turn: a token that is in the span, or else the text that follows the span."""

    text: str
    is_token: bool
    is_own: bool = True  # false if the token is the start of the next turn


def before_thinking(text: str) -> str:
    return text[: min((text.index(tag) for tag in THINK_TAGS if tag in text), default=len(text))]


def between(text: str, first: tuple[str, ...], last: tuple[str, ...] | None) -> str | None:
    """The text between the marks `first` and the next of `last`, or the end if that is None."""
    marks = list(MARK.finditer(text))
    begin, stop = None, None
    for mark in marks:
        if last and begin is not None and mark[0] in last:
            stop = mark.start()
            break
        if mark[0] in first:
            begin = mark.end()
            # A call's name and id can recur in the header of the tool's reply.
            first = tuple(each for each in first if each != mark[0] or each not in (NAME, CALL_ID))
    return None if begin is None or (last and stop is None) else text[begin:stop]


class TurnSyntax:
    """Headers and endings, each learned when it is first needed.

    `system` is empty, or a system message with the switches that the template reacts to."""

    def __init__(self, prober: Prober, vocabulary: Vocabulary, system: list[Message]) -> None:
        self._prober, self._system = prober, system
        self.vocabulary = vocabulary
        self.header: Callable[[str], Header | None] = cache(self._learn_header)
        self.ending: Callable[[bool, str | None], Ending | None] = cache(self._learn_ending)
        self.continues_turns: Callable[[], bool] = cache(self._learn_continuation)

    def _render(self, messages: list[Message], prompt: bool = False) -> str:
        return self._prober.render(self._system + messages, prompt)

    def _after(self, role: str, rest: list[Message], prompt: bool = False) -> str | None:
        """The text from a message of this role to the assistant's first word, or to the end."""
        text = self._render(leading_to(role, BEFORE) + rest, prompt)
        gap = between(text, (BEFORE,), (ANSWER, THOUGHT, NAME) if rest else None)
        if gap is not None and role == "tool":
            return gap.split(CALL_ID, 1)[-1] if self._id_follows_result else gap
        return gap

    @property
    def _id_follows_result(self) -> bool:
        return CALL_ID in self._render(leading_to("tool", BEFORE)).partition(BEFORE)[2]

    def _learn_header(self, role: str) -> Header | None:
        """The header after a message of this role."""
        answer = say("assistant", ANSWER)
        turns = [
            [answer],
            [{**answer, "reasoning_content": THOUGHT, "thinking": THOUGHT}],
            [answer, say("user", AFTER), say("assistant", EARLIER)],
            [call()],
        ]
        gaps = [gap for turn in turns if (gap := self._after(role, turn)) is not None]
        if not gaps:
            return None
        common = self.vocabulary.added.common_prefix
        always = common(*gaps)
        closing = self._after(role, []) or ""
        prompt = self._after(role, [], prompt=True) or ""
        header = common(always, prompt)
        if prompt == closing or header not in (always, prompt):
            # The generation prompt is missing, or is not what the template writes before a turn.
            header = max(header, before_thinking(always).rstrip(" "), key=len)
        shortest = before_thinking(header) if before_thinking(header).strip() else header
        extensions = [
            text[len(shortest) :] for text in (prompt, header) if text.startswith(shortest)
        ]
        opening = shortest[len(common(shortest, closing)) :]
        closes = not opening.strip()
        return Header(
            shortest if closes else opening, sorted(extensions, key=len, reverse=True), closes
        )

    def _gap(self, calls: bool, role: str | None) -> str | None:
        """The text from a turn's last word to the text of the next message, or to the end."""
        messages = [say("user", QUESTION), call() if calls else say("assistant", ANSWER)]
        own = (NAME, ARGUMENT) if calls else (ANSWER,)
        if role is not None:
            return between(self._render([*messages, say(role, AFTER)]), own, (AFTER,))
        gap = between(self._render(messages), own, None)
        header, prompt = self.header("user"), self._after("user", [], prompt=True)
        if gap and header and header.closes and prompt and prompt == self._after("user", []):
            # Some templates write the generation prompt whether or not it is asked for.
            opening = "".join(self.vocabulary.added.split(prompt.lstrip())[1:])
            return gap.removesuffix(opening) if opening.strip() else gap
        return gap

    def _learn_ending(self, calls: bool, role: str | None) -> Ending | None:
        """The ending of a turn, with or without tool calls, before this role or at the end."""
        if calls and not self._prober.renders_calls:
            return self.ending(False, role)
        last = self._gap(calls, None)
        inner = self._gap(calls, role or ("tool" if calls else "user"))
        if role is not None and inner is None:
            usual = self.ending(calls, None)
            return usual if usual and usual.is_token else None
        gap = last if role is None else inner
        if gap is None:
            return None
        own = self.vocabulary.added.common_prefix(
            *(g for g in (last, inner) if g is not None)
        ).rstrip()
        return self._choose_ending(own, gap[len(own) :], calls, role is None)

    def _choose_ending(self, own: str, rest: str, calls: bool, is_last: bool) -> Ending:
        """`own` follows the turn wherever it stands, and `rest` depends on what comes next."""
        added, special, stop = self.vocabulary.added, self.vocabulary.special, self.vocabulary.stop
        units = added.split(own)
        following = next(iter(added.split(rest.lstrip())), "")
        tokens = [unit for unit in units if unit in stop]
        if not calls:
            tokens += [unit for unit in reversed(units) if unit in special]
            tokens += [unit for unit in units[-1:] if unit in added]
        elif (plain := self.ending(False, "user")) and plain.is_token and plain.is_own:
            # The tags inside a call can be special tokens too, so only the last one counts.
            tokens += [unit for unit in units if unit == plain.text]
            tokens += [unit for unit in units[-1:] if unit in special and following not in stop]
        if tokens:
            return Ending(tokens[0], is_token=True)
        if following in special:
            return Ending(following, is_token=True, is_own=is_last or self._ends_user(following))
        return Ending(MARK.split(rest)[0], is_token=False)

    def _ends_user(self, token: str) -> bool:
        return (self._after("user", []) or "").lstrip().startswith(token)

    def _learn_continuation(self) -> bool:
        """Whether an assistant message that follows another has no header of its own."""
        header, gap = self.header("user"), self._gap(False, "assistant")
        return header is not None and (
            header.closes or (gap is not None and header.text not in gap)
        )

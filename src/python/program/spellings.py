"""Finds the spellings of a tokenizer's added tokens in text."""

import re
from collections.abc import Iterable, Iterator

WORD_OR_TAG = re.compile(r"<[^<>\s]+>|\w+|.", re.DOTALL)


class Spellings:
    """A set of spellings. A search takes no longer if there are thousands of them."""

    def __init__(self, spellings: Iterable[str]) -> None:
        self._all = frozenset(spelling for spelling in spellings if spelling.strip())
        self._lengths = sorted({len(spelling) for spelling in self._all}, reverse=True)
        starts = sorted({re.escape(spelling[:2]) for spelling in self._all})
        self._start = re.compile("|".join(starts) or "(?!)")

    def __contains__(self, text: str) -> bool:
        return text in self._all

    def length_at(self, text: str, at: int, end: int) -> int:
        """The length of the longest spelling at the start of text[at:end], or 0."""
        return next(
            (n for n in self._lengths if at + n <= end and text[at : at + n] in self._all), 0
        )

    def find(self, text: str, at: int, end: int) -> Iterator[tuple[int, int]]:
        while match := self._start.search(text, at, end):
            at = match.start()
            if length := self.length_at(text, at, end):
                yield at, at + length
            at += length or 1

    def split(self, text: str) -> list[str]:
        """Splits text into spellings, other tags, words and single characters."""
        units, at = [], 0
        for begin, end in self.find(text, 0, len(text)):
            units += [*WORD_OR_TAG.findall(text, at, begin), text[begin:end]]
            at = end
        return units + WORD_OR_TAG.findall(text, at)

    def common_prefix(self, *texts: str) -> str:
        """The longest common prefix that does not end inside a token, a tag or a word."""
        prefix = ""
        for units in zip(*map(self.split, texts), strict=False):
            if len(set(units)) > 1:
                break
            prefix += units[0]
        return prefix


class Vocabulary:
    """The tokenizer's added tokens. `special` includes `stop`, and `added` includes both."""

    def __init__(self, added: list[str], special: list[str], stop: list[str]) -> None:
        self.stop = Spellings(stop)
        self.special = Spellings(special + stop)
        self.added = Spellings(added + special + stop)

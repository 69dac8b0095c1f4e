"""Reads CSV and TSV text that the C library decodes, and keeps each row on its line number."""

import csv
import re
import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any

from csv_cells import decoder_for
from frames import Channel, InputError
from rows import Columns, RowWriter

DELIMITERS = ",;\t|"
MAX_ROW_CHARACTERS = 256 << 20  # stops an unclosed quote from reading the whole file into memory
SAMPLE_CHARACTERS = 4 << 20
START_CHARACTERS = 1 << 20  # of the text that decides what the line ends are
STRUCTURED_FORMS = frozenset(["messages", "conversations", "input_ids"])
HOW_TO_QUOTE = "put the cell in quotes, and double each quote inside it"
# The csv module ends a row at a lone \r, and before Python 3.11 it rejects \0. Surrogates, which
# UTF-8 cannot encode, stand in for both.
CR = "\udc0d"
STAND_INS = (("\r", CR), ("\0", "\udc00"))
NO_DELIMITER = "\udc1f"
TSV_CELL = re.compile(r'(?:^|(?<=[\t\n]))(?:"([^"]*(?:""[^"]*)*)"|([^\t\n]*))')


def text_pieces(channel: Channel) -> Iterator[str]:
    while True:
        channel.send(b"N")
        text = channel.receive(b"T").decode()
        if not text:
            return
        yield text


def text_lines(channel: Channel) -> Iterator[str]:
    """Lines, each of which ends in \\n or \\r\\n.

    A file that starts without any bare \\n may have had all its line ends converted, also those in
    its cells, so they become \\n. In any other file, a cell keeps its carriage returns."""
    pieces, start = text_pieces(channel), ""
    while len(start) < START_CHARACTERS and (piece := next(pieces, "")):
        start += piece
    ends_with_cr = "\n" not in start
    line_end = "\r\n" if start.count("\n") > start.count("\r\n") else "\n"
    unfinished: list[str] = []
    for text in chain([start], pieces):
        if ends_with_cr and "\n" not in text:
            text = text.replace("\r", "\n")
        else:
            ends_with_cr = False
        for character, stand_in in STAND_INS:
            text = text.replace(character, stand_in)
        *lines, rest = text.split("\n")
        if lines:
            lines[0] = "".join([*unfinished, lines[0]])
            unfinished = []
        unfinished.append(rest)
        yield from (each[:-1] + line_end if each[-1:] == CR else each + "\n" for each in lines)
    if last := "".join(unfinished):
        yield last + "\n"


def restored(cell: str) -> str:
    for character, stand_in in STAND_INS:
        cell = cell.replace(stand_in, character)
    return cell


def choose_delimiter(header: str, columns: Columns, is_tsv: bool) -> str:
    """The delimiter that reveals the most known columns, or else the most columns.

    A table of one column has none, so its cells need no quotes for a comma."""

    def score(delimiter: str) -> tuple[int, int]:
        names = next(csv.reader([header], delimiter=delimiter))
        return sum(bool(columns.our_names(name)) for name in names), len(names)

    best = max(DELIMITERS, key=score)
    if is_tsv and score(best)[0] <= score("\t")[0]:
        return "\t"
    return NO_DELIMITER if score(best) == (1, 1) else best


class Table:
    """Splits lines into rows of cells."""

    def __init__(self, lines: Iterator[str], delimiter: str, line: int) -> None:
        self._lines, self._delimiter = lines, delimiter
        self._reader = csv.reader(self._lines_of_row(), delimiter=delimiter, strict=True)
        self._first_line: str | None = None
        self._quoted: bool | None = True  # None while it is unknown whether a TSV uses quoting
        self._has_bare_quote = False
        self._size = 0
        self.line = self._next_line = line  # where the current row starts
        first = self._take() or ""
        self.names = [restored(name).strip() for name in self._read_quoted(first)]
        self._width = max((i + 1 for i, name in enumerate(self.names) if name), default=0)
        if delimiter == "\t" and '"' not in first:
            self._quoted = None

    def error(self, message: object) -> InputError:
        return InputError(f"line {self.line}: {message}")

    def _take(self) -> str | None:
        self._next_line += 1
        return next(self._lines, None)

    def _lines_of_row(self) -> Iterator[str]:
        while True:
            line, self._first_line = self._first_line or self._take(), None
            if line is None or self._size > MAX_ROW_CHARACTERS:
                raise self.error(f"a quote is not closed; {HOW_TO_QUOTE}")
            self._size += len(line)
            yield line

    def _read_quoted(self, line: str) -> list[str]:
        self._first_line, self._size = line, 0
        try:
            return next(self._reader)
        except csv.Error:
            cause = "a quote is not closed, or text follows the closing quote"
            raise self.error(f"{cause}; {HOW_TO_QUOTE}") from None

    def _fits(self, cells: list[str]) -> bool:
        return len(cells) >= self._width and not "".join(cells[len(self.names) :]).strip()

    def _lines_that_fit(self, sample: list[str], quoting: bool, is_all: bool) -> int:
        """How many lines can be read without an error, with or without quoting."""
        style = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
        reader = csv.reader(sample, delimiter="\t", strict=True, quoting=style)  # type: ignore[arg-type]
        good = 0
        try:
            for cells in reader:
                if not self._fits(cells) and "".join(cells).strip():
                    break
                good = reader.line_num
        except csv.Error:
            if reader.line_num == len(sample) and not is_all and good:
                return len(sample)  # the sample ends inside a cell
        return good

    def _uses_quoting(self, line: str) -> bool:
        """Decides from the lines ahead whether the quote that starts a TSV's cell is text."""
        sample, size = [line], 0
        for each in self._lines:
            sample.append(each)
            size += len(each)
            if size > SAMPLE_CHARACTERS:
                break
        self._lines = chain(sample[1:], self._lines)
        is_all = size <= SAMPLE_CHARACTERS
        quoted, plain = (self._lines_that_fit(sample, each, is_all) for each in (True, False))
        if quoted != plain or plain < len(sample):
            return quoted >= plain
        # A writer that quotes doubles the quotes in a cell, leaves none bare, and quotes only the
        # cells with a quote, a tab, a newline or, if it is Excel, a comma.
        cells = [match.groups() for match in TSV_CELL.finditer("".join(sample))]
        doubled = any(inside is not None and '""' in inside for inside, _ in cells)
        bare = self._has_bare_quote or any(text and '"' in text for _, text in cells)
        needless = any(inside and not re.search('["\t\n,\udc0d]', inside) for inside, _ in cells)
        if doubled == bare and (doubled or not needless):
            raise self.error(
                "cannot tell whether the quotes around a cell are part of its text; if they are "
                "not, put the header's names in quotes too, or else save the file as CSV"
            )
        return doubled

    def _split(self, line: str) -> list[str]:
        if '"' in line and self._quoted is None:
            if line.startswith('"') or '\t"' in line:
                self._quoted = self._uses_quoting(line)
            else:
                self._has_bare_quote = True
        if '"' in line and self._quoted:
            return self._read_quoted(line)
        return line[:-1].removesuffix("\r").split(self._delimiter)

    def rows(self) -> Iterator[list[str]]:
        while line := self._take():
            self.line = self._next_line - 1
            cells = self._split(line)
            if not any(map(str.strip, cells)):
                continue
            if not self._fits(cells):
                fix = (
                    "add the missing cells, and quote each cell that holds a newline"
                    if len(cells) < self._width
                    else f"quote each cell that holds {self._delimiter!r}"
                )
                count = f"{len(cells)} cell{'s' * (len(cells) != 1)}"
                raise self.error(f"the row has {count}, but the header has {self._width}; {fix}")
            yield cells


def open_table(lines: Iterator[str], is_tsv: bool, columns: Columns) -> Table | None:
    delimiter = None
    for number, line in enumerate(lines, 1):
        if number == 1 and (
            declared := re.fullmatch(r'"?sep=([^"\r\n])"?\r?\n', line, re.IGNORECASE)
        ):
            delimiter = declared[1]
        elif line.strip(DELIMITERS + " \r\n"):
            delimiter = delimiter or choose_delimiter(line, columns, is_tsv)
            return Table(chain([line], lines), delimiter, number)
    return None


def send_rows(channel: Channel, job: dict[str, Any], columns: Columns, writer: RowWriter) -> None:
    csv.field_size_limit(sys.maxsize)
    table = open_table(text_lines(channel), job["format"] == "tsv", columns)
    if table is None:
        return
    names = table.names
    selected = [
        (index, names[index], decoder_for(columns.our_names(names[index])))
        for index in columns.select(names, f"line {table.line}: ")
    ]
    writer.set_header(name for name in names if name)
    written = 0
    for cells in table.rows():
        row = {}
        for index, name, decode in selected:
            cell = restored(cells[index])
            try:
                row[name] = decode(cell) if decode else cell
            except InputError as error:
                if STRUCTURED_FORMS.isdisjoint(columns.our_names(name)):
                    row[name] = cell  # an error only if the record's form uses the column
                    continue
                raise table.error(f'the cell of "{name}" {error}') from None
        writer.skip_lines(table.line - written - 1)
        writer.write(row)
        written = table.line

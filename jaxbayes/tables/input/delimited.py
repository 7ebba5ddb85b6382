"""From delimited text to rows that all have the header's fields.

Polars pads a short row without a word, and takes any quote for the start or end of a field. So it is
given only rows that leave no doubt. Most are such already, and pass through a block at a time.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import polars as pl

from jaxbayes.tables.options.job import Job

LAYOUT_HINT = (
    "if there are lines above the header, use --skip-rows; if fields are split otherwise, --separator; "
    "if spaces align them, --separator whitespace"
)
_ROW_NAMES_HINT = "if each row starts with a name, as R's write.table leaves it, use --row-names"
_NUMBER = re.compile(r"\s*[-+−]?[.,]?\d[\d.,]*([eE][-+]?\d+)?\s*")
_DITTO = '"'
_SAMPLE_LINES, _LONGEST_FOOTER = 100, 200


class _Record(NamedTuple):
    fields: list[str]
    end: int
    """Where the next record starts."""


class Splitter:
    """The ways in which a record's quotes can be read."""

    def __init__(self, separator: str) -> None:
        self.separator, mark = separator, f"\\x{ord(separator):02x}"
        plain, ending = rf"(?P<plain>[^{mark}\n]*)", rf"(?P<ending>{mark}|\n)"
        doubled = r'"(?P<doubled>[^"]*(?:""[^"]*)*)" *?'
        escaped = r'"(?P<escaped>[^"]*(?:(?<=\\)"[^"]*)*)" *?'
        self._quoted = [re.compile(f'(?:{quoted}|(?!"){plain}){ending}') for quoted in (doubled, escaped)]
        self._lenient = re.compile(rf'(?:(?!"{mark})(?:{doubled}|{escaped})|{plain}){ending}')

    def quoted(self, text: str, start: int) -> Iterator[_Record]:
        """The readings in which each quote is closed: inner ones are doubled, or follow a backslash."""
        return filter(None, (self._record(field, text, start) for field in self._quoted))

    def alone(self, line: str) -> list[str]:
        """The fields of one line, where a quote that encloses no field is text."""
        record = self._record(self._lenient, line + "\n", 0)
        return record.fields if record else []

    @staticmethod
    def _record(field: re.Pattern[str], text: str, position: int) -> _Record | None:
        fields = []
        while found := field.match(text, position):
            parts, position = found.groupdict(), found.end()
            if parts.get("doubled") is not None:
                fields.append(parts["doubled"].replace('""', '"'))
            else:
                fields.append(parts["plain"] or (parts.get("escaped") or "").replace('\\"', '"'))
            if parts["ending"] == "\n":
                return _Record(fields, position)
        return None


def regular_text(blocks: Iterable[str], separator: str, header_row: int, job: Job) -> Iterator[bytes]:
    """Standard CSV, from blocks of whole lines that start at the header."""
    rows, start = None, 0
    # A quoted field may run on into the next block.
    for block, following in itertools.pairwise(itertools.chain(blocks, [""])):
        if rows is None:
            rows = _Rows(block + following, Splitter(separator), header_row, job)
            yield rows.written(rows.header.fields).encode()
            start = rows.header.end
        text = block + following
        stop = _end_of_quote(text, start, len(block))
        if (count := rows.count_regular(content := text[start:stop].encode())) is not None:
            rows.row, start = rows.row + count, stop
        else:
            mended, start = rows.mended(text, start, len(block))
            content = mended.encode()
        yield content
        start -= len(block)


def _end_of_quote(text: str, start: int, stop: int) -> int:
    """The end of the block, or of the line that closes a quote which is open there."""
    is_open = text.find('"', start, stop) >= 0 and text.count('"', start, stop) % 2
    return text.index("\n", text.index('"', stop)) + 1 if is_open and '"' in text[stop:] else max(start, stop)


class _Rows:
    """The rows under a header, and the number of the next."""

    def __init__(self, text: str, splitter: Splitter, header_row: int, job: Job) -> None:
        self.splitter, self.header_row, self.job, self.row = splitter, header_row, job, header_row + 1
        line = text[: text.index("\n")]
        self.header = next(splitter.quoted(text, 0), _Record(splitter.alone(line), len(line) + 1))
        self.width = len(self.header.fields)
        self.least = 1 if job.pad_rows else self._least(text)
        mark = f"\\x{ord(splitter.separator):02x}"
        field = rf'(?:"[^"\n]*(?:""[^"\n]*)*"|[^"{mark}\n]*)'
        self._run = re.compile(rf"(?:{field}(?:{mark}{field}){{{self.least - 1},{self.width - 1}}}\n|\n)*")
        self._well_quoted = rf'^(?:(?:"(?:[^"]|"")*"|[^"{mark}\n]*)[{mark}\n])*$'
        # In a block's separators and line breaks: a quote that opens in a full row and encloses another.
        full = f"{mark}{{{self.least - 1}}}"
        self._doubtful = re.compile(
            b"\r" if job.multiline is False else rf"{full}\r(?:{mark}*\r)*?{full}".encode()
        )
        self._content = bytes(set(range(256)) - {*b'"\n', ord(splitter.separator)})

    def _least(self, text: str) -> int:
        """The fewest fields in a row. Some programs end only the header with a separator."""
        named = len(list(itertools.dropwhile(lambda name: not name, reversed(self.header.fields))))
        sample = text[self.header.end :].split("\n", _SAMPLE_LINES)[:-1] if 0 < named < self.width else []
        widths = [len(fields) for fields in map(self.splitter.alone, sample) if "".join(fields).strip()]
        return named if widths and max(widths) == named else self.width

    def count_regular(self, content: bytes) -> int | None:
        """The number of rows, if all are full and have standard quotes that can hide no row."""
        marks = content.translate(None, self._content)
        row = (self.splitter.separator * (self.least - 1)).encode()
        if b'"' in marks:
            if not pl.Series([content.decode()]).str.contains(self._well_quoted).item():
                return None
            parts = marks.replace(b'""', b"").split(b'"')
            # Only the line breaks between rows are left, and \r stands for those in quotes.
            parts[1::2] = [part.replace(b"\n", b"\r") for part in parts[1::2]]
            if b"\r" in (joined := b"".join(parts)) and self._doubtful.search(joined):
                return None
            marks = b"".join(parts[::2])
        count = marks.count(b"\n")
        return count if marks == (row + b"\n") * count else None

    def mended(self, text: str, position: int, stop: int) -> tuple[str, int]:
        """The rows that start before `stop`, as standard CSV, and where the next one starts."""
        parts = []
        while position < stop:
            if (run := self._run.match(text, position, stop)) and run[0]:
                parts.append(run[0])
                self.row, position = self.row + run[0].count("\n"), run.end()
            else:
                fields, position = self._record(text, position)
                parts.append(self.written(fields))
                self.row += 1
        return "".join(parts), position

    def written(self, fields: list[str]) -> str:
        quoted = (field and '"' + field.replace('"', '""') + '"' for field in fields)
        return self.splitter.separator.join(quoted) + "\n"

    def _fits(self, fields: list[str]) -> bool:
        return self.least <= len(fields) <= self.width

    def _record(self, text: str, start: int) -> _Record:
        end = text.index("\n", start) + 1
        for record in self.splitter.quoted(text[start:end], 0):
            if self._fits(record.fields):
                return _Record(record.fields, end)
        fields = self.splitter.alone(text[start : end - 1])
        for record in () if self.job.multiline is False else self.splitter.quoted(text, start):
            if self._fits(record.fields) and self._is_one_row(fields, text[end : record.end - 1]):
                return record
        if not "".join(fields).strip():
            return _Record([], end)
        if not self._fits(fields):
            raise self._misfit(fields, text[start:])
        return _Record(fields, end)

    def _is_one_row(self, first: list[str], later: str) -> bool:
        """Whether quotes that span lines hold a text. Two stray ones would hide the rows between them."""
        if self.job.multiline or len(first) < self.least:
            return True
        lines = [self.splitter.alone(line) for line in later.split("\n")]
        numbers = _places_of_numbers(first)
        if all(_DITTO in fields and len(fields) == self.width for fields in (first, lines[-1])):
            like = [lines[-1][place] for place in numbers]
            if not like or any(_NUMBER.fullmatch(x) or x.upper() == "NA" for x in like):
                return False
        for fields in filter(self._fits, lines):
            shared = len(_places_of_numbers(fields) & numbers)
            if shared >= len(numbers) / 2 and (shared or _places_of_numbers(fields)):
                raise ValueError(
                    f"row {self.row} opens a quote that closes only in row {self.row + len(lines)}, but the "
                    "lines in it look like rows; if they are, use --no-multiline; if they are one cell's "
                    "text, --multiline"
                )
        return True

    def _misfit(self, fields: list[str], rest: str) -> ValueError:
        rest = rest[:-1] if self.job.skip_footer else rest.rstrip(blanks(self.splitter.separator))
        lines = rest.split("\n", _LONGEST_FOOTER)
        hints, is_first = [], self.row == self.header_row + 1
        if len(lines) <= _LONGEST_FOOTER and not any(map(self._holds_data, lines)) and not is_first:
            hints.append(f"if the table ends above it, use --skip-footer {len(lines) + self.job.skip_footer}")
        if any(field.startswith('"') for field in fields):
            hints.append("a quote in it is not closed")
        if len(fields) < self.width:
            hints.append("if it lacks only its last fields, use --pad-rows")
        if len(fields) > self.width or is_first:
            hints.append(LAYOUT_HINT)
        if len(fields) == self.width + 1 and is_first:
            hints.append(_ROW_NAMES_HINT)
        return ValueError(
            f"row {self.row} has {len(fields)} field{'s' * (len(fields) > 1)}, "
            f"but the header in row {self.header_row} has {self.width}; {'; '.join(hints)}"
        )

    def _holds_data(self, line: str) -> bool:
        fields = self.splitter.alone(line)
        return len(fields) >= self.least and bool(_places_of_numbers(fields))


def blanks(separator: str) -> str:
    """The characters of a row that holds nothing."""
    return f" \t\n{separator}"


def _places_of_numbers(fields: list[str]) -> set[int]:
    return {place for place, field in enumerate(fields) if _NUMBER.fullmatch(field)}

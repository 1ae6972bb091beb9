"""Read the file of `generate --prompts`: a prompt on each line, or one column of a spreadsheet."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import ftfy

from wan_sp.sp_backend.errors import InputError
from wan_sp.training.data.text import read_text

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"[,;\s]*')
_EMPTY_ROW = re.compile(r"[,;\s\u200b\ufeff\x1a]*")
_OPEN_CELL = re.compile(r'"(?:[^"]|"")*')
_COMMENT = re.compile(r"[\s\ufeff]*#")
_OPTION = re.compile(r"(?<!\S)(--(?:[whfdsglniv]|fs|cn|ci|ei)(?= +\S)|--[a-z][a-z_-]*(?=(?:=| +)-?\.?\d))")
"""The short options of kohya's and musubi-tuner's prompt files, and any other that is given a number."""
_HEADINGS = ("prompt", "prompts", "caption", "text")
"""The last two are headings only as the whole first row, since a prompt may list such words."""
_SHOWN = 10


class _Row(NamedTuple):
    line: int
    text: str


def read_prompts(file: Path) -> list[str]:
    """Return the prompts in order, without empty rows, comments, a heading, or a spreadsheet's quotes."""
    if file.suffix.lower() in (".json", ".jsonl"):
        raise InputError(f"{str(file)!r} is JSON; save its prompts as plain text, one on each line.")
    lines, delimiter = read_text(file).split("\n"), _DELIMITERS.get(file.suffix.lower())
    rows = list(_cells(file, lines, delimiter) if delimiter else _lines(file, lines))
    _refuse_options(file, rows)
    prompts = [row.text.strip() for row in rows if not _EMPTY_ROW.fullmatch(row.text)]
    if prompts and prompts[0].lower() in _HEADINGS:
        del prompts[0]
    elif prompts and any(x.strip(' "') in _HEADINGS[:2] for x in re.split(r"[,;\t]", prompts[0].lower())):
        raise InputError(f"{str(file)!r} has several columns, {prompts[0]!r}; keep only the prompts.")
    if heading := next((x for x in prompts if x.lower() in _HEADINGS[:2]), None):
        raise InputError(f"{str(file)!r} has text above its heading {heading!r}; keep only the prompts.")
    if not prompts:
        raise InputError(f"{str(file)!r} has no prompts; write one on each line.")
    return prompts


def _refuse_options(file: Path, rows: Sequence[_Row]) -> None:
    found = [(row.line, option[1]) for row in rows if (option := _OPTION.search(row.text))]
    if not found:
        return
    (line, flag), others = found[0], [str(line) for line, _ in found[1:]]
    listed = ", ".join(others[:_SHOWN]) + (f" and {len(others) - _SHOWN} more" if others[_SHOWN:] else "")
    raise InputError(
        f"Line {line} of {str(file)!r} has the option {flag}, which would be read as part of the prompt"
        f"{f' (other lines with options: {listed})' if others else ''}; remove the options, and give "
        "--width, --height, --frames, --steps, --seed or --negative-prompt to the command."
    )


def _lines(file: Path, lines: Sequence[str]) -> Iterator[_Row]:
    """Yield the lines of plain text. A spreadsheet quotes a cell with a comma or a quote here too."""
    rows = [row for row in _whole_cells(file, lines) if row.text]
    if len(rows) > 1 and all("\t" in row.text for row in rows):
        raise InputError(f"{str(file)!r} has several columns, with tabs between; keep only the prompts.")
    for row in rows:
        cell = _QUOTED_CELL.fullmatch(row.text)
        yield row._replace(text=cell[1].replace('""', '"')) if cell else row


def _whole_cells(file: Path, lines: Sequence[str]) -> Iterator[_Row]:
    """Yield the lines that are no comments, and as one those that make up a spreadsheet's cell."""
    breaks_in_cells: set[int] | None = None
    end = 0
    while end < len(lines):
        start, end = end, end + 1
        text = lines[start].strip().lstrip("\ufeff")
        if _OPEN_CELL.fullmatch(text):
            if breaks_in_cells is None:
                breaks_in_cells = _breaks_in_cells(file)
            while end in breaks_in_cells:
                end += 1
            text = "\n".join(lines[start:end]).strip().lstrip("\ufeff")
            if not _QUOTED_CELL.fullmatch(text):
                raise InputError(
                    f"Line {start + 1} of {str(file)!r} opens a quote that it does not close; close or "
                    "remove it, or name the file .csv if a quoted prompt is to hold several lines."
                )
        if not _COMMENT.match(text):
            yield _Row(start + 1, text)


def _breaks_in_cells(file: Path) -> set[int]:
    """Return the numbers of the lines that end inside a cell. Excel ends those with LF, and rows with CR LF.

    Nothing else tells such a cell from a quote that was left open, with a stray one further down.
    """
    if not file.is_file():  # A pipe can be read only once.
        return set()
    ends = re.findall(r"\r\n|\r|\n", ftfy.guess_bytes(file.read_bytes())[0])
    return {number for number, end in enumerate(ends, 1) if end == "\n"} if "\r\n" in ends else set()


def _cells(file: Path, lines: Sequence[str], delimiter: str) -> Iterator[_Row]:
    """Yield the cells of a table's only column."""
    filled = [line for line in lines if line.strip() and not _COMMENT.match(line)]
    if len({line.count(";") for line in filled}) == 1 and all(";" in x.rpartition('"')[2] for x in filled):
        delimiter = ";"  # As spreadsheets save it where the comma is the decimal mark.
    row_lines: list[int] = []

    def without_comments() -> Iterator[str]:
        for number, line in enumerate(lines, 1):
            if row_lines or not _COMMENT.match(line):  # Within a quoted cell, `#` is text.
                row_lines.append(number)
                yield f"{line}\n"

    remedy = "keep one column of prompts, or name the file .txt to have each line taken whole."
    try:
        for row in csv.reader(without_comments(), delimiter=delimiter, skipinitialspace=True, strict=True):
            cells = [_Row(row_lines[0], cell) for cell in row if cell.strip()]
            if len(cells) > 1:
                raise InputError(f"Line {row_lines[0]} of {str(file)!r} has {len(cells)} columns; {remedy}")
            yield from cells
            row_lines.clear()
    except csv.Error as error:
        fault = f"is not valid ({error}); {remedy}"
        if len(row_lines) > 1 or _OPEN_CELL.fullmatch(lines[row_lines[0] - 1]):
            fault = "opens a quote that is not closed; close or remove it."
        raise InputError(f"Line {row_lines[0]} of {str(file)!r} {fault}") from error

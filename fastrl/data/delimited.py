"""CSV and TSV as spreadsheets and people save them."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterator

HEADER_SEARCH_LINES = 20


def find_header(text: str, is_heading: Callable[[str], bool]) -> tuple[str, int]:
    """The delimiter and the number of lines above the header, the first line with a known column name."""
    lines = text.split("\n", HEADER_SEARCH_LINES)[:HEADER_SEARCH_LINES]
    fallback, most = (",", 0), 0
    for start, line in enumerate(lines):
        splits = {d: [cell.strip().strip('"') for cell in line.split(d)] for d in ",\t;|"}
        known = [d for d, cells in splits.items() if any(map(is_heading, cells))]
        delimiter = max(known or splits, key=lambda d: len(splits[d]))
        if known and not _continues_a_table(lines[:start], delimiter, splits[delimiter], is_heading):
            return delimiter, start
        # With no known name, a plausible header still lets the error list the columns.
        if most < 2 and (filled := sum(map(bool, splits[delimiter]))) > most:
            fallback, most = (delimiter, start), filled
    return fallback


def _continues_a_table(
    above: list[str], delimiter: str, cells: list[str], is_heading: Callable[[str], bool]
) -> bool:
    """A cell of the data may be a word such as "question". Titles are narrower than a table, or set apart."""
    if sum(map(is_heading, cells)) > 1:
        return False
    width = min(2, sum(map(bool, cells)))
    splits = [line.split(delimiter) for line in above if not line.startswith("#")]
    is_row = [len(row) >= len(cells) and sum(bool(c.strip(' "')) for c in row) >= width for row in splits]
    return sum(is_row) > 1 or (len(cells) > 1 and is_row[-1:] == [True])


def delimited_rows(name: str, text: str, delimiter: str, start: int) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield (source, row) for the rows under the header. Cells stay text."""
    try:
        records = _split(name, text, delimiter, start, quoted=True)
    except ValueError:
        if delimiter != "\t":
            raise
        records = _split(name, text, delimiter, start, quoted=False)  # many TSV writers never quote
    else:
        if delimiter == "\t":
            _check_quotes_join_no_rows(records)
    if not records:
        return
    source, header = records[0]
    while not header[-1]:
        header.pop()
    columns = [cell or f"column_{number}" for number, cell in enumerate(header, 1)]
    column, count = Counter(columns).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{source}: the header names {column!r} {count} times")
    for source, cells in records[1:]:
        if len(cells) < len(header) or any(cells[len(header) :]):
            hint = f"; put quotes around a cell that holds {delimiter!r}" if len(cells) > len(header) else ""
            raise ValueError(f"{source}: {len(cells)} cells, but the header has {len(header)}{hint}")
        if cells[: len(header)] != header:  # joined files repeat it
            yield source, dict(zip(columns, cells, strict=False))


def _check_quotes_join_no_rows(records: list[tuple[str, list[str]]]) -> None:
    """In a TSV file that was written without quoting, two stray quotes join all the rows between them."""
    for source, cells in records:
        lines = [line.split("\t") for line in "\t".join(cells).split("\n") if line]
        width = len(records[0][1])
        if len(lines) > 1 and width > 1 and all(len(line) == width and line[0].strip() for line in lines):
            raise ValueError(
                f'{source}: a " opens a cell of {len(lines)} lines, but each of them is also a whole row; '
                'if they are rows, put quotes around that cell and write its " as "", or else save as JSON'
            )


def _split(name: str, text: str, delimiter: str, start: int, *, quoted: bool) -> list[tuple[str, list[str]]]:
    lines = io.StringIO(text)
    for _ in range(start):
        lines.readline()
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    records, line = [], start + 1
    usual_limit = csv.field_size_limit(max(len(text), csv.field_size_limit()))
    try:
        for record in reader:
            # Space around a one-line cell is padding; in a longer one it may be indentation.
            cells = [cell if "\n" in cell else cell.strip().lstrip("\ufeff") for cell in record]
            if any(cells):
                records.append((f"{name}, line {line}", cells))
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f'{name}, line {line}: broken quoting ({error}); close the quote, and write " in a cell as ""'
        ) from None
    finally:
        csv.field_size_limit(usual_limit)
    return records

"""Reads the documents in a file or a folder of files: text, JSON Lines or Parquet.

To add a format, write a function that yields its records and list it in `_RECORD_READERS`.
If a change gives other text for the same file, raise `_VERSION` in `checked.py`.
"""

import io
import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from jinfinity.checkpoint.run_dir import METRICS_FILE
from jinfinity.core.errors import Error, as_error, cause_of, print_note
from jinfinity.core.sizes import MiB, format_size
from jinfinity.data import text

_LONGEST_RECORD = 16 * MiB
_ROWS_AT_ONCE = 64


def files(path: Path | None) -> list[Path | None]:
    """Returns `path` itself, or for a folder its data files at any depth, sorted by name."""
    if path is None or not path.is_dir():
        if path and path.suffix.lower() in (".json", ".csv", ".tsv"):
            print_note(f"{path} is read as plain text. For its records, save it as .jsonl.")
        return [path]
    found = sorted(_under(path, set()))
    if others := [x for x in found if x.suffix.lower() not in _IN_A_FOLDER]:
        rest = f" and {len(others) - 1} more" * (len(others) > 1)
        print_note(f"Only {', '.join(_IN_A_FOLDER)} files are read, not {others[0]}{rest}.")
    if len(others) == len(found):
        raise Error(f"{path} has no {', '.join(_IN_A_FOLDER)} file. Set data to a folder that has.")
    return [x for x in found if x.suffix.lower() in _IN_A_FOLDER]


def _under(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yields the files under `folder`, except hidden ones and those of training runs."""
    seen.add(folder.resolve())
    with as_error(f"Cannot list {folder}", "Make it readable.", OSError):
        paths = [x for x in sorted(folder.iterdir()) if x.name[0] != "."]
    for path in paths:
        if not path.is_dir():
            yield from [path] * (path.name != METRICS_FILE)
        elif path.resolve() not in seen and not (path / METRICS_FILE).exists():
            yield from _under(path, seen)


def read(path: Path | None, column: str) -> Iterator[Iterator[str]]:
    """Yields each document as pieces of text, which must be consumed before the next document.

    Args:
        path: A file or a folder, or None for Python's manual. A text file is one document.
        column: The field that holds the text, in formats where each record is a document.
    """
    paths = files(path)
    return read_files(paths, column, may_be_blank=paths != [path])


def read_files(
    paths: Iterable[Path | None], column: str, *, may_be_blank: bool
) -> Iterator[Iterator[str]]:
    """Does the work of `read` on the result of `files`. Only a folder's files may be blank."""
    for file in paths:
        suffix = file.suffix.lower() if file else ""
        if file is None or suffix not in _RECORD_READERS:
            yield text.read_pieces(file, may_be_blank=may_be_blank)
            continue
        for place, record in _RECORD_READERS[suffix](file, column):
            if not isinstance(record, dict) or column not in record:
                raise _no_column(place, column, record if isinstance(record, dict) else ())
            if not isinstance(content := record[column], str):
                found = "null" if content is None else f"a {type(content).__name__}"
                raise Error(f"{place} has {found} as its {column}. Make it text, or remove it.")
            if content.strip():
                yield text.cut(io.StringIO(content, newline=None), place, is_file=False)


def _read_json_lines(file: Path, column: str) -> Iterator[tuple[str, object]]:
    with text.opened(file) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(_LONGEST_RECORD), ""), 1):
            place = f"{file}, line {number},"
            if len(line) == _LONGEST_RECORD:
                raise Error(f"{place} is over {format_size(_LONGEST_RECORD)}. Split that record.")
            text.check(line, str(file), number)
            try:
                if line.strip():
                    yield place, json.loads(line)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise Error(
                    f"{place} is not JSON: {cause}. Put one object on each line."
                ) from error


def _read_parquet(file: Path, column: str) -> Iterator[tuple[str, object]]:
    # PyArrow takes 40 MiB of memory, which other formats need not pay.
    import pyarrow
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(file, buffer_size=MiB, pre_buffer=False) as table:
            if column not in (names := table.schema_arrow.names):
                raise _no_column(str(file), column, names)
            batches = table.iter_batches(_ROWS_AT_ONCE, columns=[column], use_threads=False)
            for number, row in enumerate((x for batch in batches for x in batch.to_pylist()), 1):
                yield f"{file}, row {number},", row
    except (OSError, UnicodeError, pyarrow.ArrowException) as error:
        raise Error(f"Cannot read {file} as Parquet: {cause_of(error)}. Copy it again.") from error
    pyarrow.default_memory_pool().release_unused()


def _no_column(place: str, column: str, names: Collection[str]) -> Error:
    way = f"Set text_column to one of: {', '.join(names)}." if names else "Make it an object."
    return Error(f"{place} has no column {column!r}. {way}")


# Each reader yields pairs: where a record is, for error messages, and the record.
_RECORD_READERS = {
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".parquet": _read_parquet,
}
_IN_A_FOLDER = (".txt", *_RECORD_READERS)

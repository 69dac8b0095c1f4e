"""Reads one part of the rows of a Parquet or Arrow IPC file, a small batch at a time."""

import mmap
import os
import struct
from collections.abc import Iterator
from typing import Any

from arrow_values import column_reader, pa
from frames import Channel, InputError, quote
from rows import Columns, RowWriter

FILE = 4
BATCH_BYTES = 1 << 20
MAX_BATCH_ROWS = 1024


def batch_rows(rows: int, size: int) -> int:
    return max(1, min(MAX_BATCH_ROWS, rows * BATCH_BYTES // max(size, 1)))


class ParquetTable:
    def __init__(self) -> None:
        import pyarrow.parquet

        # Opened again, the file has an offset that no other process moves.
        path = f"/proc/self/fd/{FILE}"
        source = pa.OSFile(path) if os.access(path, os.R_OK) else os.fdopen(FILE, "rb")
        self._file = pyarrow.parquet.ParquetFile(source, buffer_size=BATCH_BYTES, pre_buffer=False)
        self.schema = self._file.schema_arrow

    def count_rows(self, selected: list[int]) -> int:
        return int(self._file.metadata.num_rows)

    def batches(self, selected: list[int], first: int) -> Iterator[tuple[int, Any]]:
        """Batches with the numbers of their first rows, from the row group of row `first` on."""
        names = [self.schema.names[index] for index in selected]
        start = 0
        for index in range(self._file.num_row_groups):
            group = self._file.metadata.row_group(index)
            if group.num_rows and start + group.num_rows > first:
                size, at = batch_rows(group.num_rows, group.total_byte_size), start
                for batch in self._file.iter_batches(size, [index], names, use_threads=False):
                    yield at, batch
                    at += batch.num_rows
            start += group.num_rows


class IpcTable:
    """The file is mapped, so skipping a batch reads only its metadata unless it is compressed."""

    def __init__(self) -> None:
        self._map = mmap.mmap(FILE, 0, access=mmap.ACCESS_READ)
        self._is_stream = self._map[:6] != b"ARROW1"
        reader = self._open([])
        self.schema = reader.schema
        # When pyarrow selects columns in the file format, it copies them. That pays only if the
        # batches are compressed, which shows in memory that the first one takes.
        self._selects = self._is_stream
        if not self._is_stream and reader.num_record_batches:
            batch = reader.get_batch(0)
            self._selects = 2 * pa.total_allocated_bytes() > batch.get_total_buffer_size()

    def _open(self, selected: list[int]) -> Any:
        options = pa.ipc.IpcReadOptions(included_fields=selected, use_threads=False)
        open_reader = pa.ipc.open_stream if self._is_stream else pa.ipc.open_file
        return open_reader(pa.py_buffer(self._map), options=options)

    def _stored_batches(self, selected: list[int]) -> Iterator[Any]:
        reader = self._open(selected if self._selects else [])
        for batch in (
            reader if self._is_stream else map(reader.get_batch, range(reader.num_record_batches))
        ):
            yield batch
            self._release_pages()

    def _release_pages(self) -> None:
        self._map.madvise(mmap.MADV_DONTNEED)

    def count_rows(self, selected: list[int]) -> int:
        return sum(batch.num_rows for batch in self._stored_batches(selected[:1]))

    def batches(self, selected: list[int], first: int) -> Iterator[tuple[int, Any]]:
        start = 0
        for batch in self._stored_batches(selected):
            if start + batch.num_rows > first:
                batch.validate()
                size = batch_rows(batch.num_rows, batch.get_total_buffer_size())
                for at in range(max(first - start, 0), batch.num_rows, size):
                    yield start + at, batch.slice(at, size)
                    self._release_pages()
            start += batch.num_rows


def send_part(
    channel: Channel,
    job: dict[str, Any],
    columns: Columns,
    writer: RowWriter,
    table: ParquetTable | IpcTable,
) -> None:
    names = table.schema.names
    selected = columns.select(names)
    total = table.count_rows(selected)
    first, end = (total * part // job["parts"] for part in (job["part"], job["part"] + 1))
    if job["part"]:
        channel.send(b"F", struct.pack("<Q", first))
    if first == end:
        return
    writer.set_header(names)
    readers = {names[index]: column_reader(table.schema.field(index)) for index in selected}
    for start, whole in table.batches(selected, first):
        skipped = max(first - start, 0)
        if skipped >= whole.num_rows:
            continue
        start += skipped
        batch = whole.slice(skipped, end - start)
        values = [read(batch.column(name), start) for name, read in readers.items()]
        rows = (
            zip(*values, strict=True)
            if values
            else [()] * min(whole.num_rows - skipped, end - start)
        )
        for start, row in enumerate(rows, start + 1):  # noqa: B020
            writer.progress = (start - first) / (end - first)
            writer.write(dict(zip(readers, row, strict=True)))
        if start == end:
            return
    raise InputError("the file has fewer rows than its metadata says; download or write it again")


def send_rows(channel: Channel, job: dict[str, Any], columns: Columns, writer: RowWriter) -> None:
    is_parquet = job["format"] == "parquet"
    try:
        send_part(channel, job, columns, writer, ParquetTable() if is_parquet else IpcTable())
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InputError(
            f"pyarrow cannot read the file as {'Parquet' if is_parquet else 'Arrow'} "
            f"({quote(error)}); if it is damaged or incomplete, download or write it again"
        ) from None

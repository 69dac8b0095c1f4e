"""Serves a table job: sends the rows of a CSV, TSV, Parquet or Arrow file."""

from typing import Any

from frames import Channel
from rows import Columns, RowWriter


def serve(channel: Channel, job: dict[str, Any]) -> None:
    if job["format"] in ("csv", "tsv"):
        from csv_reader import send_rows
    else:
        from arrow_reader import send_rows

    channel.send(b"K")
    writer = RowWriter(channel)
    try:
        send_rows(channel, job, Columns(job), writer)
    finally:
        writer.flush()  # an error in an earlier row is reported first
    channel.send(b"D")

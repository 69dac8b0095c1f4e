"""The child process of the C library: reads one job, and serves it until the library hangs up."""

import json
import os

from frames import Channel, InputError, describe

OPTIONAL_MODULES = {"jinja2": "jinja2", "markupsafe": "jinja2", "pyarrow": "pyarrow"}


def serve(channel: Channel) -> None:
    """Imports only what the job needs, because start-up time counts."""
    job = json.loads(channel.receive(b"J"))
    if job["job"] == "chat":
        import chat_job

        chat_job.serve(channel, job)
    elif job["job"] == "table":
        import table_job

        table_job.serve(channel, job)
    else:
        raise InputError(f"the job {job['job']!r} is unknown; reinstall moiety")


def main() -> None:
    channel = Channel()
    try:
        serve(channel)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name in OPTIONAL_MODULES:
            channel.send(b"M", OPTIONAL_MODULES[error.name].encode())
        else:
            channel.send(b"E", describe(error))
    os._exit(0)  # pyarrow's threads can delay or abort the interpreter's shutdown


if __name__ == "__main__":
    main()

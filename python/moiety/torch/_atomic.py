"""Replaces a folder atomically.

The new folder is written to `.NAME.partial/new`, synced, and swapped with the old one by renameat2.
A file system without RENAME_EXCHANGE takes two renames, between which the old folder is at
`.NAME.partial/old`.
"""

import ctypes
import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from moiety._native import PathName
from moiety.torch._collectives import Communicator

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _staging_dir(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def last_complete(folder: PathName) -> Path:
    """The folder itself or, if a save was killed between its two renames, the old folder's path."""
    path = Path(folder).resolve()
    return old if not path.exists() and (old := _staging_dir(path) / "old").exists() else path


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _swap(a: Path, b: Path) -> bool:
    rename = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if rename is None:
        return False
    return not rename(_AT_FDCWD, bytes(a), _AT_FDCWD, bytes(b), _RENAME_EXCHANGE)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target, follow_symlinks=False)
    except OSError:
        shutil.copy2(source, target, follow_symlinks=False)


def _recover(folder: Path) -> None:
    if last_complete(folder) != folder:
        last_complete(folder).rename(folder)


def _clean_up(folder: Path) -> None:
    with suppress(OSError):
        _recover(folder)
        shutil.rmtree(_staging_dir(folder))


def _prepare(folder: Path, cleanup: ExitStack) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; name a folder")
    if os.path.ismount(folder) or Path.cwd().is_relative_to(folder):
        raise ValueError(
            f"{folder} is a mount point or holds the working directory, so it cannot be replaced "
            "atomically; name a folder inside it"
        )
    staging_dir = _staging_dir(folder)
    staging_dir.mkdir(parents=True, exist_ok=True)
    lock = os.open(staging_dir, os.O_RDONLY)
    cleanup.callback(os.close, lock)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno == errno.EWOULDBLOCK:
            raise OSError(
                f"another process is saving in {folder}; if it is a rank of this job, "
                "parallelize the model, or save on one rank only"
            ) from None
    cleanup.callback(_clean_up, folder)
    _recover(folder)
    for leftover in staging_dir.iterdir():
        shutil.rmtree(leftover)
    (staging_dir / "new").mkdir()


def _commit(folder: Path, kept: list[Path]) -> None:
    new = _staging_dir(folder) / "new"
    for path in [*new.rglob("*"), new]:
        fsync(path)
    for path in (path for path in kept if not (new / path.name).exists()):
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, new / path.name, symlinks=True, copy_function=_link_or_copy)
        else:
            _link_or_copy(str(path), str(new / path.name))
    fsync(new)
    if folder.exists():
        shutil.copymode(folder, new)
    if not folder.exists() or not _swap(new, folder):
        if folder.exists():
            folder.rename(new.with_name("old"))
        new.rename(folder)
    fsync(folder.parent)


@contextmanager
def replacing(
    folder: PathName, comm: Communicator, to_keep: Callable[[Path], list[Path]]
) -> Iterator[Path]:
    """Yields an empty folder to fill, which then replaces `folder` atomically. Collective.

    `to_keep` lists the entries of the old folder to carry over, and raises if the folder must not
    be replaced.
    """
    comm.require_same([os.fspath(folder)], "the folder to save in")
    path = Path(folder).resolve()
    with ExitStack() as cleanup:
        with comm.failing_together():
            if comm.rank == 0:
                _prepare(path, cleanup)
                if path.exists():
                    to_keep(path)
        with comm.failing_together():
            if not _staging_dir(path).is_dir():
                raise FileNotFoundError(
                    f"this rank cannot see the files that rank 0 writes in {path.parent}; choose a "
                    "folder on a file system that all ranks share"
                )
        yield _staging_dir(path) / "new"
        with comm.failing_together():
            if comm.rank == 0:
                _commit(path, to_keep(path) if path.exists() else [])
                cleanup.close()

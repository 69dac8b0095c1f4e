"""Replacing a folder whole, or not at all.

The new one is written in `.NAME.partial/new`, synced, and swapped with the old one in one call. A
file system that cannot swap takes two renames, between which the old one is `.NAME.partial/old`.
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
from moiety.torch._ranks import Ranks

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def _workshop(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def last_whole(folder: PathName) -> Path:
    """The folder or, if a save was killed between its two renames, where it lies."""
    path = Path(folder).resolve()
    return old if not path.exists() and (old := _workshop(path) / "old").exists() else path


def sync(path: Path) -> None:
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
    if last_whole(folder) != folder:
        last_whole(folder).rename(folder)


def _clear_up(folder: Path) -> None:
    with suppress(OSError):
        _recover(folder)
        shutil.rmtree(_workshop(folder))


def _prepare(folder: Path, cleanup: ExitStack) -> None:
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; name a folder")
    if os.path.ismount(folder) or Path.cwd().is_relative_to(folder):
        raise ValueError(
            f"{folder} is a mount point or holds the working directory, so it cannot be replaced "
            "as a whole; name a folder inside it"
        )
    workshop = _workshop(folder)
    workshop.mkdir(parents=True, exist_ok=True)
    lock = os.open(workshop, os.O_RDONLY)
    cleanup.callback(os.close, lock)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as problem:
        if problem.errno == errno.EWOULDBLOCK:
            raise OSError(
                f"another process is saving in {folder}; if it is a rank of this job, "
                "parallelize the model, or save on one rank only"
            ) from None
    cleanup.callback(_clear_up, folder)
    _recover(folder)
    for leftover in workshop.iterdir():
        shutil.rmtree(leftover)
    (workshop / "new").mkdir()


def _commit(folder: Path, kept: list[Path]) -> None:
    new = _workshop(folder) / "new"
    for path in [*new.rglob("*"), new]:
        sync(path)
    for path in (path for path in kept if not (new / path.name).exists()):
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, new / path.name, symlinks=True, copy_function=_link_or_copy)
        else:
            _link_or_copy(str(path), str(new / path.name))
    sync(new)
    if folder.exists():
        shutil.copymode(folder, new)
    if not folder.exists() or not _swap(new, folder):
        if folder.exists():
            folder.rename(new.with_name("old"))
        new.rename(folder)
    sync(folder.parent)


@contextmanager
def replacing(
    folder: PathName, ranks: Ranks, to_keep: Callable[[Path], list[Path]]
) -> Iterator[Path]:
    """Collective: gives a new folder to fill, which then takes this one's place.

    `to_keep` says which entries of the old one go along, and raises if it must not be replaced.
    """
    ranks.require_same([os.fspath(folder)], "the folder to save in")
    path = Path(folder).resolve()
    with ExitStack() as cleanup:
        with ranks.together():
            if ranks.rank == 0:
                _prepare(path, cleanup)
                if path.exists():
                    to_keep(path)
        with ranks.together():
            if not _workshop(path).is_dir():
                raise FileNotFoundError(
                    f"what rank 0 makes in {path.parent} is not seen here; choose a folder on a "
                    "file system that all ranks share"
                )
        yield _workshop(path) / "new"
        with ranks.together():
            if ranks.rank == 0:
                _commit(path, to_keep(path) if path.exists() else [])
                cleanup.close()

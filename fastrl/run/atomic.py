"""Writing and removing files and folders so that a kill at any moment leaves none half done."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError

DRAFT, OLD = "draft", "old"  # how the hidden names end that a file has before and after its own


def replace(final: Path, write: Callable[[Path], object]) -> None:
    """Writes a file or folder under another name first."""
    # In a folder of its own, which also takes any temporary files that `write` makes beside it.
    draft, old = draft_of(final), hidden(final, OLD)
    try:
        remove(draft.parent)
        draft.parent.mkdir(parents=True)
        write(draft)
        for written in [*draft.rglob("*"), draft]:
            sync(written)
        if final.is_dir():
            remove(old)
            final.rename(old)
        draft.replace(final)
        sync(final.parent)
        remove(old)
    except (OSError, SafetensorError) as error:
        raise OSError(f"cannot write {final}: {error}") from error
    finally:
        if old.is_dir() and not final.exists():
            old.rename(final)
        remove(draft.parent)


def rehearse(final: Path, write: Callable[[Path], object]) -> None:
    """Writes a folder beside `final`, and removes it again."""
    draft = draft_of(final)
    try:
        draft.mkdir(parents=True)
        write(draft)
    except OSError as error:
        raise OSError(f"cannot write {final}: {error}") from error
    except (ValueError, TypeError) as error:
        raise ValueError(f"{final} could not be saved after training: {error}") from error
    finally:
        remove(draft.parent)


def discard(path: Path) -> None:
    """Removes a file or folder, if it is there, so that it is never seen half gone."""
    if path.exists():
        remove(hidden(path, DRAFT))
        remove(path.rename(hidden(path, DRAFT)))


def tidy(folder: Path) -> None:
    """Undoes what a kill left of `replace` and `discard`."""
    for old in folder.glob(f".?*.{OLD}"):
        if old.is_dir() and not (final := old.with_name(old.stem[1:])).exists():
            old.rename(final)
    for leftover in [*folder.glob(f".?*.{DRAFT}"), *filter(Path.is_dir, folder.glob(f".?*.{OLD}"))]:
        remove(leftover)


def draft_of(final: Path) -> Path:
    return hidden(final, DRAFT) / final.name


def hidden(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    except OSError:
        if not path.is_dir():  # some file systems cannot sync a folder
            raise
    finally:
        os.close(handle)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)

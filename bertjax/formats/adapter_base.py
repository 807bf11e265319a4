"""How an adapter's files name its base model without giving away a path, and how that model is found again.

The files hold a name that is safe to share, and a key. The whole path stays in this user's cache, under that key.
"""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from bertjax.base import storage

_KEY = re.compile(r"[0-9a-f]{16}")


def names_of(source: str) -> tuple[str, str | None]:
    """Return the name to share and, unless it is a Hub model's, the path that finds it from any working directory."""
    if storage.is_remote(source):
        return f"./{source.rstrip('/').rpartition('/')[2]}", source
    path = Path(source).expanduser()
    if not (path.is_absolute() or path.exists()):
        return source, None
    location = Path(os.path.normpath(path.absolute()))  # a file in the Hub's cache is a link, which must stay one
    is_inside = not path.is_absolute() and ".." not in path.parts and bool(path.parts)
    return f"./{path.as_posix() if is_inside else location.name}", str(location)


def remember(location: str | None) -> str | None:
    """Note the path in the cache, and return the key that `recall` takes.

    With no cache to write to, the base is later found by its name, or is given.
    """
    if location is None:
        return None
    key = hashlib.sha256(os.fsencode(location)).hexdigest()[:16]
    with suppress(OSError, RuntimeError):
        note = _notes() / key
        if not note.exists():
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_bytes(os.fsencode(location))
    return key


def recall(key: object) -> str | None:
    """Return the path that was remembered under this key on this machine, if something is still there."""
    if not (isinstance(key, str) and _KEY.fullmatch(key)):
        return None
    with suppress(OSError, RuntimeError):
        location = os.fsdecode((_notes() / key).read_bytes())
        if storage.is_remote(location) or (location and Path(location).exists()):
            return location
    return None


def find(name: str, folder: Path, key: object) -> str:
    """Return what to open for the base that the adapter in `folder` calls `name`. A name that the user edited wins."""
    location = recall(key)
    if location and name.startswith("./") and Path(name).name == Path(location).name:
        return location
    beside = folder.resolve().parent / name
    if not Path(name).exists() and beside.exists():
        return str(beside)
    return name


def _notes() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "bertjax", "bases")

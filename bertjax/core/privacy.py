"""What a model says of its training goes to strangers, so it has the names of files and never their places."""

import os
import re
from collections.abc import Mapping
from typing import Any

# A path starts from the root, the home folder, a parent, a drive or a bucket.
_PATH = re.compile(r"/.|~[\w.-]*/|\.\./|[A-Za-z]:[\\/]|\\\\|\w+://")


def without_paths(value: Any) -> Any:
    """Return the same text, list or mapping, with each path in it cut to its last part."""
    if isinstance(value, Mapping):
        return {key: without_paths(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(item) for item in value]
    if isinstance(value, os.PathLike):
        value = str(value)
    if isinstance(value, str) and _PATH.match(value):
        return re.split(r"[\\/]", value.rstrip("\\/"))[-1]
    return value

"""The verbs that work on checkpoints, without JAX."""

import json
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from bertjax.base.errors import printable
from bertjax.base.notices import status


def convert(options: Namespace) -> None:
    """Write a checkpoint in another format."""
    from bertjax.formats import conversion

    conversion.convert(options.model, options.destination, options.to, force=options.force, overrides=options.overrides)
    status(f"wrote the model to {options.destination} in the {options.to} format")


def inspect(options: Namespace) -> None:
    """Show a checkpoint's format, architecture and heads, and what becomes of each tensor."""
    from bertjax.formats import conversion

    report = conversion.inspect(options.model, options.overrides)
    if options.json:
        print(json.dumps(report))
        return
    tensors = report.pop("tensors")
    width = max((len(tensor["name"]) for tensor in tensors), default=0)
    for tensor in tensors:
        used_as, note = ", ".join(tensor["used_as"]), tensor["note"]
        outcome = f"-> {used_as}" + (f" ({note})" if note else "") if used_as else f"ignored: {note}"
        print(printable(f"{tensor['name']:{width}}  {tensor['shape']!s:14}  {outcome}"))
    used = sum(bool(tensor["used_as"]) for tensor in tensors)
    print()  # the summary comes last, where it stays on the screen
    for key, value in (report | {"tensors": f"{used} used, {len(tensors) - used} ignored"}).items():
        print(printable(f"{key:12}  {_plain(value)}"))


def _plain(value: Any) -> str:
    if isinstance(value, Mapping):
        return " ".join(f"{key}={_plain(item)}" for key, item in value.items() if item is not None)
    if isinstance(value, list):
        return ",".join(map(str, value)) or "none"
    return "none" if value is None else str(value).lower() if isinstance(value, bool) else str(value)

"""The figures of `bench --suite` as Markdown, ready to paste."""

from collections.abc import Mapping, Sequence
from typing import Any

from bertjax.base.errors import printable
from bertjax.planning.report import as_arguments

_COLUMNS = (
    *("Workload", "Rows of", "Kernel", "Tokens/s", "MFU"),
    *("XLA: tokens/s", "XLA: MFU", "Estimated MFU", "Levanter: tokens/s"),
)
_LEGEND = (
    "Tokens a second are for one device, measured on made-up text. The XLA columns are the same work with XLA's "
    "attention. An estimate is the TPU compiler's, with collectives. Levanter's figures are from one researcher's "
    "unreviewed logs (github.com/XenonMolecule/marin)."
)
_SMALL = "On a CPU the models and rows are tiny. That shows that the suite runs, and says nothing of speed."


def describe_suite(figures: Mapping[str, Any]) -> str:
    settings = f", with {as_arguments(figures['settings'])}" if figures["settings"] else ""
    title = f"`bertjax bench --suite` on {figures['devices']}{settings}, in {figures['seconds']:.0f} s"
    checks = [f"- {one['name']}: {'' if one['ok'] else 'FAILED: '}{_code(one['detail'])}" for one in figures["checks"]]
    table = _table([_COLUMNS, *(_cells(row, figures["device_count"]) for row in figures["rows"])])
    problems = [
        f"- {row['workload']}, {row['length']:,}{which}: {_code(row[key]['problem'])}"
        for row in figures["rows"]
        for key, which in (("measured", ""), ("xla", ", with XLA's attention"))
        if row[key]["problem"]
    ]
    sections = [title, "\n".join(checks), table, "\n".join(problems), _SMALL if figures["small"] else _LEGEND]
    return "\n\n".join(filter(None, sections))


def _cells(row: Mapping[str, Any], devices: int) -> list[str]:
    estimate, levanter = row["estimate"], row["levanter_texts_per_second"]
    return [
        row["workload"],
        f"{row['length']:,}",
        ", ".join(row["measured"]["kernels"] or ()),
        *_speed(row["measured"], devices),
        *_speed(row["xla"], devices),
        f"{estimate['mfu']:.0%} on {estimate['tpu']}" if estimate else "",
        f"{levanter * row['length']:,.0f}" if levanter else "",
    ]


def _speed(figures: Mapping[str, Any], devices: int) -> list[str]:
    if figures["problem"]:
        return ["see below", ""]
    use = f"{figures['tflops_per_device']:.3g} TFLOP/s" if figures["mfu"] is None else f"{figures['mfu']:.1%}"
    return [f"{figures['tokens_per_second'] / devices:,.0f}", use]


def _table(rows: Sequence[Sequence[str]]) -> str:
    """Padded, so that it also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _code(text: str) -> str:
    """A compiler's message is full of what Markdown would take for markup."""
    return "`" + printable(text).replace("`", "'") + "`"

"""The figures of `plan`, `bench` and `doctor`, for people."""

import datetime
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from bertjax.base.errors import printable

Figures = Mapping[str, Any]

_SUITE_COLUMNS = (
    "Workload",
    "Rows of",
    "Kernel",
    "Tokens/s",
    "MFU",
    "XLA: tokens/s",
    "XLA: MFU",
    "Estimated MFU",
    "Levanter: tokens/s",
)
_SUITE_LEGEND = (
    "Tokens a second are for one device, measured on made-up text. The XLA columns are the same work with XLA's "
    "attention. An estimate is the TPU compiler's, with collectives. Levanter's figures are from one researcher's "
    "unreviewed logs (github.com/XenonMolecule/marin)."
)
_CPU_LEGEND = "On a CPU the models and rows are tiny. That shows that the suite runs, and says nothing of speed."


def describe_plan(figures: Figures) -> str:
    """Return the report of `plan`."""
    title = f"Estimates for {figures['tpu']} ({figures['chips']} chips) from the TPU compiler; nothing was measured."
    heading = f"{title}\n{_workload(figures['workload'])}"
    memory = f"{_gib(figures['hbm_bytes'])} of {_gib(figures['hbm_capacity_bytes'])} HBM a chip"
    if not figures["fits"]:
        rows = {"fits": f"NO: {memory}", "remedy": figures["remedy"]}
        return f"{heading}\n\n{_table(rows)}"

    rows = {
        "fits": f"yes: {memory}",
        "step time": f"{figures['step_ms']:.1f} ms, of which {figures['collective_ms']:.1f} ms are collectives",
        "real tokens a second": f"{figures['tokens_per_second']:,.0f}",
        "MFU": f"{figures['mfu']:.1%}, or {figures['mfu_with_collectives']:.1%} with collectives",
    }
    if figures["run_seconds"] is not None:
        duration = datetime.timedelta(seconds=round(figures["run_seconds"]))
        rows["whole run"] = f"{duration} ({figures['steps']:,} steps)"
    total = figures["cycles"]
    breakdown = _cycles_table(figures["breakdown"] | {"total": total}, total)
    by_bytes = _cycles_table(figures["charged_by_bytes"], total)
    not_charged = ", ".join(f"{count:,} {opcode}" for opcode, count in figures["not_charged"].items())
    sections = [
        heading,
        _table(rows),
        f"Cycles a chip and step, without collectives:\n{breakdown}",
        f"Of those, charged by bytes for want of an estimate:\n{by_bytes}",
        f"Not charged, being views or copies that overlap compute: {not_charged}",
    ]
    return "\n\n".join(sections)


def describe_bench(figures: Figures) -> str:
    """Return the report of `bench`."""
    step_time = f"{figures['step_ms']:.1f} ms"
    if figures["estimate"]:
        step_time += f" (the compiler's estimate: {figures['estimate']['step_ms']:.1f} ms)"
    rows = {
        "step time": step_time,
        "real tokens a second": f"{figures['tokens_per_second']:,.0f} ({figures['real_token_share']:.1%} of all)",
        **_device_use(figures),
        "waiting for input": f"{figures['input_wait_ms']:.2f} ms a step",
    }
    title = f"Measured over {figures['steps']} steps on {figures['devices']}."
    return f"{title}\n{_workload(figures['workload'])}\n\n{_table(rows)}"


def describe_forward(figures: Figures) -> str:
    """Return the report of `bench --infer`."""
    rows = {
        "sequences a second": f"{figures['sequences_per_second']:,.1f}",
        "real tokens a second": f"{figures['tokens_per_second']:,.0f}",
        **_device_use(figures),
    }
    title = f"Measured the forward pass of `{figures['workload']['verb']}` on {figures['devices']}."
    work = "{layers} layers of {hidden}, {tokens:,} tokens in {sequences:,} sequences of up to {length}"
    return f"{title}\n{work.format(**figures['workload'])}\n\n{_table(rows)}"


def describe_tuning(figures: Figures) -> str:
    """Return the report of `bench --tune` as TOML, in which all but the winning keys is a comment."""
    start = figures["trials"][0]["keys"]
    rows = {}
    for trial in figures["trials"]:
        changes = {key: value for key, value in trial["keys"].items() if value != start[key]}
        name = as_arguments(changes) or "the config's own"
        rows[name] = trial["problem"] or f"{trial['step_ms']:.1f} ms a step"
    work = "the forward pass" if figures["infer"] else "training"
    gain = f"{figures['speedup']:.2f} times the speed of" if figures["speedup"] else "in place of"
    lines = [
        f"Tuned {work} on {figures['devices']} in {figures['seconds']:.0f} s, at {figures['steps']} steps a trial.",
        *_table(rows).split("\n"),
        f"The fastest, {gain} the config's own, as arguments:",
        f"  {as_arguments(figures['keys'])}",
        "Or for the config, where a section that it has already takes only the keys:",
    ]
    comment = "\n".join(f"# {printable(line)}" for line in lines)
    return "\n\n".join([comment, *_toml_sections(figures["keys"])])


def describe_suite(figures: Figures) -> str:
    """Return the report of `bench --suite` as Markdown, ready to paste."""
    settings = f", with {as_arguments(figures['settings'])}" if figures["settings"] else ""
    title = f"`bertjax bench --suite` on {figures['devices']}{settings}, in {figures['seconds']:.0f} s"
    checks = []
    for check in figures["checks"]:
        verdict = "" if check["ok"] else "FAILED: "
        checks.append(f"- {check['name']}: {verdict}{_as_code(check['detail'])}")
    table = [_suite_cells(row, figures["device_count"]) for row in figures["rows"]]
    problems = []
    for row in figures["rows"]:
        name = f"{row['workload']}, {row['length']:,}"
        if row["measured"]["problem"]:
            problems.append(f"- {name}: {_as_code(row['measured']['problem'])}")
        if row["xla"]["problem"]:
            problems.append(f"- {name}, with XLA's attention: {_as_code(row['xla']['problem'])}")
    legend = _CPU_LEGEND if figures["small"] else _SUITE_LEGEND
    sections = [title, "\n".join(checks), _markdown_table(_SUITE_COLUMNS, table), "\n".join(problems), legend]
    return "\n\n".join(filter(None, sections))


def describe_checks(findings: Figures) -> str:
    """Return the report of `doctor`."""
    checks = findings["checks"]
    rows = {}
    for check in checks:
        mark = "ok" if check["ok"] else "FAILED"
        rows[f"{mark:6}  {check['name']}"] = printable(check["detail"])
    failed = sum(not check["ok"] for check in checks)
    verdict = f"{failed} of {len(checks)} checks failed" if failed else f"all {len(checks)} checks passed"
    seconds = sum(check["seconds"] for check in checks)
    return f"bertjax doctor: {verdict}, in {seconds:.0f} s\n{_table(rows)}"


def describe_step(figures: Figures) -> str:
    """Return the figures of a timed step on one line."""
    speed = f"{figures['step_ms']:.1f} ms, {figures['tokens_per_second']:,.0f} tokens a second"
    if figures["mfu"] is not None:
        speed += f", {figures['mfu']:.1%} MFU"
    return f"{speed} ({_workload(figures['workload'])})"


def as_arguments(keys: Mapping[str, Any]) -> str:
    """Return dotted keys as they are typed on the command line."""
    return " ".join(f"{key}={str(value).lower()}" for key, value in keys.items() if value is not None)


def _toml_sections(keys: Mapping[str, Any]) -> list[str]:
    lines_by_section = defaultdict[str, list[str]](list)
    for key, value in keys.items():
        section, name = key.split(".")
        lines_by_section[section].append(f"{name} = {json.dumps(value)}")
    return ["\n".join([f"[{section}]", *lines]) for section, lines in lines_by_section.items()]


def _suite_cells(row: Figures, devices: int) -> list[str]:
    estimate = row["estimate"]
    levanter = row["levanter_texts_per_second"]
    return [
        row["workload"],
        f"{row['length']:,}",
        ", ".join(row["measured"]["kernels"] or ()),
        *_speed_cells(row["measured"], devices),
        *_speed_cells(row["xla"], devices),
        f"{estimate['mfu']:.0%} on {estimate['tpu']}" if estimate else "",
        f"{levanter * row['length']:,.0f}" if levanter else "",
    ]


def _speed_cells(figures: Figures, devices: int) -> list[str]:
    if figures["problem"]:
        return ["see below", ""]
    tokens = f"{figures['tokens_per_second'] / devices:,.0f}"
    if figures["mfu"] is None:
        return [tokens, f"{figures['tflops_per_device']:.3g} TFLOP/s"]
    return [tokens, f"{figures['mfu']:.1%}"]


def _device_use(figures: Figures) -> dict[str, str]:
    return {
        "useful TFLOP/s a device": f"{figures['tflops_per_device']:.3g}",
        "MFU": "unknown: this device's peak is not listed" if figures["mfu"] is None else f"{figures['mfu']:.1%}",
        "peak memory": _gib(figures["peak_memory_bytes"]),
    }


def _workload(workload: Figures) -> str:
    return (
        "{layers} layers of {hidden}, {tokens_per_chip:,} tokens a device in rows of {length}, {dtype}, {activation}, "
        "{attention} attention, dropout {dropout} and {attention_dropout} on attention"
    ).format(**workload)


def _cycles_table(cycles: Mapping[str, int], total: int) -> str:
    return _table({name: f"{count / 1e6:7.2f} M  {count / total:6.1%}" for name, count in cycles.items()})


def _table(rows: Mapping[str, str]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join(f"  {name:{width}}  {value}" for name, value in rows.items())


def _markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a table whose cells are padded, so that it also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(f"| {' | '.join(map(str.ljust, cells, widths))} |" for cells in [header, rule, *rows])


def _as_code(text: str) -> str:
    """Quote a compiler's message, which is full of what Markdown would take for markup."""
    return "`" + printable(text).replace("`", "'") + "`"


def _gib(size: int | None) -> str:
    return "an unknown amount" if size is None else f"{size / 2**30:.2f} GiB"

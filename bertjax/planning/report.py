"""The figures of `plan` and `bench`, for people."""

import datetime
from collections.abc import Mapping
from typing import Any


def describe_plan(figures: Mapping[str, Any]) -> str:
    verdict = "yes" if figures["fits"] else "NO"
    rows = {"fits": f"{verdict}: {_gib(figures['hbm_bytes'])} of {_gib(figures['hbm_capacity_bytes'])} HBM a chip"}
    if figures["fits"]:
        rows |= {
            "step time": f"{figures['step_ms']:.1f} ms, of which {figures['collective_ms']:.1f} ms are collectives",
            "real tokens a second": f"{figures['tokens_per_second']:,.0f}",
            "MFU": f"{figures['mfu']:.1%}, or {figures['mfu_with_collectives']:.1%} with collectives",
        }
        if figures["run_seconds"] is not None:
            duration = datetime.timedelta(seconds=round(figures["run_seconds"]))
            rows["whole run"] = f"{duration} ({figures['steps']:,} steps)"
    else:
        rows["remedy"] = figures["remedy"]
    title = f"Estimates for {figures['tpu']} ({figures['chips']} chips) from the TPU compiler; nothing was measured."
    sections = [f"{title}\n{_workload(figures['workload'])}", _table(rows)]
    if figures["fits"]:
        total = figures["cycles"]

        def cycles(parts: Mapping[str, int]) -> str:
            return _table({name: f"{count / 1e6:7.2f} M  {count / total:6.1%}" for name, count in parts.items()})

        free = ", ".join(f"{count:,} {opcode}" for opcode, count in figures["not_charged"].items())
        sections += [
            f"Cycles a chip and step, without collectives:\n{cycles(figures['breakdown'] | {'total': total})}",
            f"Of those, charged by bytes for want of an estimate:\n{cycles(figures['charged_by_bytes'])}",
            f"Not charged, being views or copies that overlap compute: {free}",
        ]
    return "\n\n".join(sections)


def describe_bench(figures: Mapping[str, Any]) -> str:
    estimate = figures["estimate"]
    beside = f" (the compiler's estimate: {estimate['step_ms']:.1f} ms)" if estimate else ""
    rows = {
        "step time": f"{figures['step_ms']:.1f} ms{beside}",
        "real tokens a second": f"{figures['tokens_per_second']:,.0f} ({figures['real_token_share']:.1%} of all)",
        "useful TFLOP/s a device": f"{figures['tflops_per_device']:.3g}",
        "MFU": "unknown: this device's peak is not listed" if figures["mfu"] is None else f"{figures['mfu']:.1%}",
        "peak memory": _gib(figures["peak_memory_bytes"]),
        "waiting for input": f"{figures['input_wait_ms']:.2f} ms a step",
    }
    title = f"Measured over {figures['steps']} steps on {figures['devices']}."
    return f"{title}\n{_workload(figures['workload'])}\n\n{_table(rows)}"


def _workload(workload: Mapping[str, Any]) -> str:
    return (
        "{layers} layers of {hidden}, {tokens_per_chip:,} tokens a device in rows of {length}, {dtype}, {activation}, "
        "{attention} attention, dropout {dropout} and {attention_dropout} on attention"
    ).format(**workload)


def _table(rows: Mapping[str, str]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join(f"  {name:{width}}  {value}" for name, value in rows.items())


def _gib(size: int | None) -> str:
    return "an unknown amount" if size is None else f"{size / 2**30:.2f} GiB"

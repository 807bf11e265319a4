"""What a finished run leaves in its folder."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from bertjax.base.files import write_file, write_json
from bertjax.core.run_config import RunConfig
from bertjax.core.schema import Params
from bertjax.core.task import Readout
from bertjax.formats import guard
from bertjax.inference.model import Model
from bertjax.parallel import hosts
from bertjax.tasks.multilabel import Multilabel
from bertjax.tasks.reports.page import render
from bertjax.tasks.reports.scores import can_report, report_on
from bertjax.training import provenance
from bertjax.training.build import Setup
from bertjax.training.reporting import read_log
from bertjax.training.written import MANIFEST, REPORT, RESULTS, Written


class Trained(NamedTuple):
    model: Model
    folder: Path
    results: dict[str, Any]


class Outcome(NamedTuple):
    params: Params
    """The ones to keep, on this host"""
    results: dict[str, Any]
    readout: Readout | None
    """Theirs on the held-out examples, if the task `needs_readout`"""


def needs_readout(setup: Setup) -> bool:
    return can_report(setup.task) or isinstance(setup.task, Multilabel)


def save(outcome: Outcome, run: RunConfig, setup: Setup, held_out: Any, output: Path) -> Trained:
    params, results, readout = outcome
    model, task = setup.model(params), setup.task
    if readout and isinstance(task, Multilabel) and task.tune_thresholds:
        model = dataclasses.replace(model, task=task.tuned(readout, held_out))
    model = model._with_provenance(provenance.describe(run, setup, results))

    def write() -> dict[str, Any]:
        record = Written(output)
        record.check()  # the user may have put a file there while the run went on
        with record.writing(MANIFEST, RESULTS):
            model.save(str(output / "model"))
            write_json(output / RESULTS, results)
        if readout or not (held_out and can_report(task)):  # otherwise an earlier attempt's report stays
            report = report_on(task, readout, held_out) if readout and can_report(task) else None
            page = render(f"{output.name}: {task.name}", read_log(output), results["eval"], report)
            with record.writing(REPORT):
                write_file(output / REPORT, page)
        return results

    results = hosts.from_leader("writing the model", write)
    saved = dataclasses.replace(model, _read_from=tuple(guard.model(str(output / "model"))))
    return Trained(saved._with_provenance(model.provenance), output / "model", results)

"""What a finished run leaves in its folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from bertjax.base.files import write_file, write_json
from bertjax.formats import guard
from bertjax.inference.model import Model
from bertjax.parallel import hosts
from bertjax.tasks.reports.page import render
from bertjax.training.reporting import read_log
from bertjax.training.written import MANIFEST, REPORT, RESULTS, Written


class Trained(NamedTuple):
    model: Model
    folder: Path
    results: dict[str, Any]


def save(
    model: Model, provenance: Mapping[str, Any], results: dict[str, Any], report: Mapping[str, Any] | None, output: Path
) -> Trained:
    """Have the leader write the model, results.json and report.html. Every host gets the leader's results."""
    assert model.task is not None
    folder = output / "model"
    title = f"{output.name}: {model.task.name}"

    def write() -> dict[str, Any]:
        record = Written(output)
        record.check()  # the user may have put a file there while the run went on
        with record.writing(MANIFEST, RESULTS):
            model.with_origin(provenance).save(str(folder))
            write_json(output / RESULTS, results)
        page = render(title, read_log(output), results["eval"], report)
        with record.writing(REPORT):
            write_file(output / REPORT, page)
        return results

    agreed = hosts.from_leader("writing the model", write)
    return Trained(model.with_origin(provenance, guard.model(str(folder))), folder, agreed)

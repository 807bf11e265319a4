"""The verbs that say how fast a config trains."""

import json
from argparse import Namespace

from bertjax.core.run_config import read_run_config
from bertjax.planning.offline import prepare_process
from bertjax.planning.report import describe_bench, describe_plan


def plan(options: Namespace) -> None:
    """Compile the training step for a TPU slice without one, and estimate its memory and speed."""
    run = read_run_config(options.config, options.overrides)
    prepare_process()
    from bertjax.planning.plan import plan_run

    figures = plan_run(run, options.tpu, options.hlo)
    print(json.dumps(figures) if options.json else describe_plan(figures))


def bench(options: Namespace) -> None:
    """Time real training steps on the attached devices."""
    run = read_run_config(options.config, options.overrides)
    from bertjax.planning.bench import bench_run

    figures = bench_run(run, options.steps, options.profile)
    print(json.dumps(figures) if options.json else describe_bench(figures))

from bertjax.training.build import Run
from bertjax.training.datasets import read_train_data


def one_step_run(start, mesh, optimizer=None):
    return Run.on(start, read_train_data(start), mesh, optimizer, steps=1)

"""Shared by the tests of the readers."""

import pytest

from bertjax import DataConfig
from bertjax.base.notices import one_call
from bertjax.core.data_config import Listed
from bertjax.readers.records import read_records


@pytest.fixture(name="read")
def read_fixture(tmp_path):
    """The texts and labels in a new file, which must give the same texts when its labels are not asked for."""

    @one_call()
    def read(name, content, reader=read_records, labelled=True, **data):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        files, config = [str(tmp_path / name)], DataConfig(**data)
        records = list(reader(files, config, labelled=labelled))
        assert list(reader(files, config, labelled=False)) == [record._replace(label=None) for record in records]
        return [record[:2] for record in records]

    return read


def listed(reader, items, labelled=True):
    return [record[:2] for record in reader([Listed(items)], DataConfig(), labelled=labelled)]

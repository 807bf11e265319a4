import pytest

import bertjax
from tests.retrieval.faq.samples import BERT


@pytest.fixture(scope="session")
def model():
    return bertjax.load(BERT)

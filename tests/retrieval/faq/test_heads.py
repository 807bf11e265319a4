"""The heads as Flax modules. test_modelscope.py holds their results."""

import jax
import jax.numpy as jnp
import pytest

from bertjax.core.schema import ATTENTION_POOLING, MGIMN, RELATION, flatten, schema
from bertjax.retrieval.faq.heads import AttentionPooling, Mgimn, Relation, Texts
from tests.support.helpers import TINY

WIDTH = TINY.hidden_size
QUERY, SUPPORT = (Texts(jnp.ones((*shape, WIDTH)), jnp.ones(shape, bool)) for shape in ((5,), (3, 2, 5)))


@pytest.mark.parametrize(
    ("head", "module", "inputs"),
    [
        (ATTENTION_POOLING, AttentionPooling(), (QUERY.vectors, QUERY.mask[None])),
        (RELATION, Relation(), (QUERY.vectors, QUERY.vectors[:3])),
        (MGIMN, Mgimn(WIDTH), (QUERY, SUPPORT)),
    ],
)
def test_a_head_makes_the_schemas_parameters_in_named_submodules(head, module, inputs):
    def initialize():
        return module.init(jax.random.key(0), *inputs, capture_intermediates=True, mutable=True)

    made = jax.eval_shape(initialize)
    shapes = {name: x.shape for name, x in flatten({"heads": {head.name: made["params"]}}).items()}
    assert shapes == {name: spec.shape for name, spec in schema(TINY, (head,)).items() if name.startswith("heads/")}
    assert made["intermediates"].keys() == {"__call__", *made["params"]}

"""Two hosts, of which only the second has trouble with some kernels."""

import json

import pytest

pytestmark = pytest.mark.cluster

SCRIPT = """
import json, sys
import bertjax
from tests.support.failing_kernels import kernels_that_fail

config = json.loads(sys.argv[1])
is_second = config["cluster.process_id"] == 1
fails_to_compile = lambda name, call: is_second and name == "blocks"
fails_check = lambda name: is_second and name == "short"
with kernels_that_fail(fails_to_compile, fails_check) as traced:
    bertjax.train(config)
print("\\n" + json.dumps({str(training): name for name, _, training in traced}))
"""


def test_hosts_agree_on_the_kernel_in_training_and_evaluation(machines, classification):
    keys = classification | {"train.steps": 2}
    hosts = [machines.python("-c", SCRIPT, json.dumps(keys | own), devices=2) for own in machines.cluster(2)]
    last_traced = [json.loads(host.ends_with().splitlines()[-1]) for host in hosts]
    assert last_traced == [{"True": "splash", "False": "splash"}] * 2
    assert "fails its check on some hosts" in hosts[0].err and "on host 1, " in hosts[0].err

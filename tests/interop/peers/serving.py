"""A peer runs in another framework's environment, and answers calls from the tests one JSON line at a time."""

import json
import os
import sys
import traceback

import numpy as np

OUTPUTS = {
    "logits": "logits",
    "prediction_logits": "logits",
    "seq_relationship_logits": "nsp_logits",
    "start_logits": "start_logits",
    "end_logits": "end_logits",
    "last_hidden_state": "last_hidden_state",
    "pooler_output": "pooler_output",
}


def named(outputs):
    """A framework's output object as arrays under bertjax's names."""
    found = {ours: getattr(outputs, theirs, None) for theirs, ours in OUTPUTS.items() if theirs in outputs}
    return {name: value.numpy() for name, value in found.items() if value is not None}


def serve(*functions):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # frameworks print
    by_name = {function.__name__: function for function in functions}
    for line in sys.stdin:
        name, arguments, result = json.loads(line)
        try:
            np.savez(result, **(by_name[name](**arguments) or {}))
            print(json.dumps(None), file=replies, flush=True)
        except Exception:
            print(json.dumps(traceback.format_exc()), file=replies, flush=True)

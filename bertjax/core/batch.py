"""What goes into the model and what comes out. Both are named tuples, and so JAX pytrees.

Axis names, here and in every annotation:

    rows      rows of a batch                  hidden   the model's width
    length    tokens in a row                  heads    attention heads
    slots     sequences that a row can hold    vocab    entries in the vocabulary
    masked    predicted positions in a row     classes  a classifier's outputs
"""

from typing import Any, NamedTuple

Array = Any  # NumPy on the host, JAX on a device


class Batch(NamedTuple):
    """Rows that each hold one or more sequences, and then padding."""

    token_ids: Array
    """[rows, length]"""
    type_ids: Array
    """[rows, length]"""
    positions: Array
    """[rows, length], from 0 in each sequence"""
    sequence_ids: Array
    """[rows, length], 1, 2, ... along a row and 0 for padding. A token attends to the tokens that share its id."""
    starts: Array
    """[rows, slots], where each sequence begins; [rows] in a padded batch, whose outputs then have no slots axis"""
    masked_positions: Array = None
    """[rows, masked], where the masked-LM head predicts; None for everywhere"""
    targets: dict[str, Array] = {}  # noqa: RUF012
    """What each loss compares with, by the loss's name"""
    weights: dict[str, Array] = {}  # noqa: RUF012
    """How much each target counts, by the loss's name; 0 for padding"""


class Outputs(NamedTuple):
    """The model's results. A field is None when the model lacks its head."""

    last_hidden_state: Array
    """[rows, length, hidden]"""
    pooler_output: Array = None
    """[rows, slots, hidden]"""
    logits: Array = None
    """From the first head that the model has: a classifier's [rows, slots, classes], a choice head's [rows, slots, 1],
    a tagger's [rows, length, classes], or the masked-LM head's [rows, masked, vocab]"""
    nsp_logits: Array = None
    """[rows, slots, 2]; class 0 is a true continuation and class 1 a random one"""
    start_logits: Array = None
    """[rows, length]"""
    end_logits: Array = None
    """[rows, length]"""
    sentence_embedding: Array = None
    """[rows, slots, width], pooled as the checkpoint says: what `embed` gives"""

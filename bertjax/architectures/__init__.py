"""Model families, one file each, and the remapper that their tables drive. Nothing here imports JAX."""

from bertjax.architectures.base import Architecture
from bertjax.architectures.bert import BertFamily, StructBertFamily
from bertjax.architectures.distilbert import DistilBertFamily
from bertjax.architectures.ernie import ErnieFamily
from bertjax.architectures.megatron_bert import MegatronBertFamily
from bertjax.architectures.roberta import RobertaFamily, XlmRobertaFamily

__all__ = [
    "Architecture",
    "BertFamily",
    "DistilBertFamily",
    "ErnieFamily",
    "MegatronBertFamily",
    "RobertaFamily",
    "StructBertFamily",
    "XlmRobertaFamily",
]

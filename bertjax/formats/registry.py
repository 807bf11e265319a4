"""The foreign formats, each one file that detects, reads and writes it."""

from bertjax.formats import google, hf, keras_bert, megatron, paddle

# A folder is the first of these that it holds. A file is the last that takes it, as Transformers' endings are common.
FORMATS = (hf.FORMAT, keras_bert.FORMAT, paddle.FORMAT, megatron.FORMAT, google.FORMAT)

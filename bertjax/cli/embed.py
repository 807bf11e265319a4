"""The `embed` verb."""

import signal
from argparse import ArgumentParser, Namespace

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import notice, status
from bertjax.base.storage import as_path, is_remote
from bertjax.cli.common import data_keys, load_model, read_settings
from bertjax.core.run_config import RunConfig
from bertjax.parallel import preemption
from bertjax.retrieval.quantize import PRECISIONS, quantize

_SHARD_SIZE = 2**15
_LARGEST_SHARD = 2**24
_FOR_SHARDS = "for shards, end the name after -o with /"


def add_arguments(command: ArgumentParser) -> None:
    add = command.add_argument
    add("-o", "--output", metavar="OUT", required=True, help="a .npy file; or FOLDER/, for shards with ids that resume")
    add("--precision", choices=PRECISIONS, default="float32", help="how the vectors are stored (default: float32)")
    add("--id", metavar="COLUMN", help="the column of ids for the shards, where it has no usual name")
    add("--shard-size", type=int, metavar="N", help=f"texts in a shard (default: {_SHARD_SIZE})")


def embed(options: Namespace) -> None:
    """Write one vector for each record, to a NumPy file or to a folder of shards."""
    config = read_settings(options)
    if writes_shards(options.output):
        _to_shards(options, config)
    else:
        _to_file(options, config)


def writes_shards(output: str) -> bool:
    """Say whether the output names a folder."""
    return output.endswith("/") or (not is_remote(output) and as_path(output).is_dir())


def _to_file(options: Namespace, config: RunConfig) -> None:
    if options.shard_size is not None or options.id is not None:
        raise BertjaxError(f"--shard-size and --id do not go with a single file; {_FOR_SHARDS}")
    if config.data.skip_bad_rows and options.precision in ("int8", "binary"):
        raise BertjaxError(f"{options.precision} has no NaN to keep a skipped row's place in a file; {_FOR_SHARDS}")
    if not options.output.endswith(".npy") or config.given_in("cluster"):
        notice(f"{options.output} will be one NumPy file, written by this host alone; {_FOR_SHARDS}")
    from bertjax.data.vectors import write_vectors
    from bertjax.readers.records import read_records

    model = load_model(options, data_keys(options))
    if options.precision == "int8":
        if model.pooling.similarity != "cosine" and not model.pooling.normalize:
            problem = f"a single file has no scales, and the model's {model.pooling.similarity} similarity needs them"
            raise BertjaxError(f"{problem}; {_FOR_SHARDS}")
        notice(f"a single file has no scales, so compare its vectors by their cosine; {_FOR_SHARDS}")
    embedder = model.embedder(config.data)
    blocks = embedder.blocks(read_records([options.file], config.data, labelled=False))
    stored = (quantize(block, options.precision).vectors for block in blocks)
    sample = quantize([0] * model.embedding_size, options.precision).vectors  # for a stored row's width and dtype
    count = write_vectors(as_path(options.output), stored, sample.size, sample.dtype)
    status(f"wrote {count:,} vectors of {model.embedding_size} numbers to {options.output}")


def _to_shards(options: Namespace, config: RunConfig) -> None:
    shard_size = _SHARD_SIZE if options.shard_size is None else options.shard_size
    if not 1 <= shard_size <= _LARGEST_SHARD:
        raise BertjaxError(f"--shard-size must be from 1 to {_LARGEST_SHARD:,}, not {shard_size}")
    with preemption.deferring_interrupts(second_kills=True):  # an import that is broken off may crash
        import jax

        from bertjax.parallel import cluster, hosts
        from bertjax.retrieval.embedding import embed_corpus

    with cluster.joined(config.cluster):
        if jax.process_count() > 1:
            # JAX's runtime has caught this signal, to give time to save. Here there is nothing to save.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with hosts.together("loading the model"):
            cluster_keys = {f"cluster.{key}" for key in config.given_in("cluster")}
            model = load_model(options, data_keys(options) | cluster_keys)
        count = embed_corpus(
            model,
            options.file,
            as_path(options.output),
            config.data,
            prompt=config.embed.prompt,
            precision=options.precision,
            shard_size=shard_size,
            id_column=options.id,
        )
        status(f"{options.output} has {count:,} vectors of {model.embedding_size} numbers, in {options.precision}")

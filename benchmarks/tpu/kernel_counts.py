"""Count the grid steps, bytes moved and vector operations of one layer's attention on a TPU, forward and backward.

It needs jax 0.7.2, and no TPU. Run it from the project's root: python -m benchmarks.tpu.kernel_counts
"""

import argparse
import sys

from benchmarks.tpu import counting, mosaic
from bertjax.nn.compute import Compute, kernel_for
from bertjax.nn.kernels import catalog
from bertjax.nn.kernels.catalog import Call, Name

TOKENS = 8192


def base_call(length: int, window: int | None = None, rate: float = 0.0) -> Call:
    """A layer of a base model, in training."""
    return Call(length, 768, 12, "bfloat16", rate, window)


CALLS = {
    "BERT, 128, dropout": base_call(128, rate=0.1),
    "BERT, 512, dropout": base_call(512, rate=0.1),
    "BERT, 512": base_call(512),
    "MPNet, 512, dropout": base_call(512, rate=0.1)._replace(relative="bias"),
    "DeBERTa-v3, 512, dropout": base_call(512, rate=0.1)._replace(relative="disentangled"),
    "ModernBERT, 512, window": base_call(512, window=64),
    "ModernBERT, 1,024, window": base_call(1024, window=64),
    "ModernBERT, 8,192, window": base_call(8192, window=64),
    "ModernBERT, 1,024": base_call(1024),
    "ModernBERT, 2,048": base_call(2048),
    "ModernBERT, 8,192": base_call(8192),
    # The short kernel turns rotary positions itself. For the others XLA does, which is not counted here.
    "ModernBERT, 512, window, rotary": base_call(512, window=64)._replace(relative="rotary"),
    "ModernBERT, 512, rotary": base_call(512)._replace(relative="rotary"),
}


def chosen_for(call: Call) -> Name:
    """What `compute.attention=auto` takes on a TPU."""
    return kernel_for(Compute(call.dtype, "pallas"), call)


def counts_of(name: Name, call: Call, generation: int = 5) -> counting.Counts:
    """For 8,192 tokens, with one text in each row."""
    return counting.count(mosaic.trace(name, call, generation, rows=TOKENS // call.length), generation)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--generation", type=int, choices=mosaic.DEVICE_KINDS, default=5)
    parser.add_argument("--all", action="store_true", help="count every kernel that serves, and not only auto's")
    parser.add_argument("--top", type=int, default=0, metavar="N", help="also list the N commonest operations")
    options = parser.parse_args()
    if not mosaic.HAS_PASSES:
        sys.exit(mosaic.NO_PASSES)

    print(f"Counts, not times, for TPU v{options.generation}: {TOKENS:,} tokens at width 768, one text a row.\n")
    print("| Layer, rows | Kernel | Grid steps | MB moved | M vector operations |\n|---|---|---|---|---|")
    for title, call in CALLS.items():
        serving = [name for name in catalog.MATMULS if not catalog.obstacle(name, call)]
        for name in serving if options.all else [chosen_for(call)]:
            counts = counts_of(name, call, options.generation)
            figures = f"{counts.grid_steps:,} | {counts.bytes_moved / 1e6:,.0f} | {counts.operations.total() / 1e6:.2f}"
            print(f"| {title} | {name} | {figures} |", flush=True)
            for operation, runs in counts.operations.most_common(options.top):
                print(f"| | {operation} | | | {runs / 1e6:.2f} |")


if __name__ == "__main__":
    main()

"""`python train.py CONFIG.toml [key=value ...]` is `bertjax train ...`."""

import sys

from bertjax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))

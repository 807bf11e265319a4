"""The verb that tokenizes a corpus."""

import json
import re
from argparse import Namespace

from bertjax.base.errors import BertjaxError
from bertjax.base.notices import status
from bertjax.core.run_config import read_run_config


def prepare(options: Namespace) -> None:
    """Tokenize a corpus into shards to pretrain on; run again with the same output, it resumes."""
    run = read_run_config(None, options.overrides)
    part = re.fullmatch(r"(\d+)/(\d+)", options.part)
    if not part or int(part[1]) >= int(part[2]):
        raise BertjaxError(f"--part must be I/N, with I from 0 to N - 1, not {options.part!r}")
    from bertjax.pretraining.prepare import prepare
    from bertjax.pretraining.preparing import Part

    counts = prepare(options.files, options.output, options.tokenizer, run, Part(int(part[1]), int(part[2])))
    if counts:
        size = f"{counts.tokens:,} tokens in {counts.documents:,} documents"
        status(f"prepared {size}; pretrain on them with data.train={options.output}")
    else:
        status(f"part {options.part} is done; the corpus is ready when the other parts are")
    if options.json:
        print(json.dumps({"complete": bool(counts), **(counts._asdict() if counts else {})}))

"""Data files on the Hugging Face Hub and in Google Cloud Storage."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bertjax.base.errors import BertjaxError
from bertjax.readers.decoding import require


@contextmanager
def _fetching(url: str) -> Iterator[None]:
    try:
        yield
    except BertjaxError:
        raise
    except Exception as error:  # the HTTP clients, and so their exceptions, differ between versions
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise BertjaxError(f"cannot read {url}: {reason}") from None


def hub_files(url: str) -> Iterator[tuple[str, Path]]:
    """Each file that matches, downloaded to the Hub's cache when its turn comes."""
    import huggingface_hub  # slow to import, and local files never need it

    with _fetching(url):
        hub = huggingface_hub.HfFileSystem()
        for match in _matches(hub, url, "hf://datasets/OWNER/NAME/data/train-*.parquet"):
            file: Any = hub.resolve_path(match)
            path = huggingface_hub.hf_hub_download(
                file.repo_id, file.path_in_repo, repo_type=file.repo_type, revision=file.revision
            )
            yield f"hf://{match}", Path(path)


def bucket_files(url: str) -> Iterator[tuple[str, Path]]:
    """Each file that matches, as a local copy that lasts until the next is asked for."""
    with _fetching(url):
        bucket = require("gcsfs", "gcsfs", url).GCSFileSystem(use_listings_cache=False)
        for match in _matches(bucket, url, "gs://BUCKET/data/*.jsonl"):
            with tempfile.TemporaryDirectory() as scratch:
                bucket.get_file(match, str(copy := Path(scratch, "input")))
                yield f"gs://{match.lstrip('/')}", copy


def _matches(filesystem: Any, url: str, example: str) -> list[str]:
    found = filesystem.glob(url.partition("://")[2], detail=True)
    if files := sorted(name for name, details in found.items() if details["type"] == "file"):
        return files
    raise BertjaxError(f"no file that you may read matches {url}; name files, as in '{example}'")

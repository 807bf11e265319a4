"""gs:// paths that lead to memory. Like a real bucket's client, it reads the name given to `rm` or `mv` as a glob."""

import io
import itertools
from pathlib import Path
from typing import ClassVar

import fsspec
import pytest
from fsspec.registry import _registry


class MemoryBucket(fsspec.AbstractFileSystem):
    protocol, cachable = ("gs", "gcs"), False
    objects: ClassVar[dict[str, tuple[bytes, int]]] = {}
    generations = itertools.count(1)

    @staticmethod
    def before(action, key):
        """Tests replace it, to look at the bucket or to fail between two requests."""

    def ls(self, path, detail=True, **_):
        path, found = self._strip_protocol(path).strip("/"), {}
        for key, (content, generation) in list(self.objects.items()):
            if key == path or key.rpartition("/")[0] == path:
                found[key] = {"name": key, "type": "file", "size": len(content), "generation": generation}
            elif key.startswith(f"{path}/"):
                name = f"{path}/{key.removeprefix(f'{path}/').partition('/')[0]}"
                found[name] = {"name": name, "type": "directory", "size": 0}
        if not found:
            raise FileNotFoundError(path)
        return list(found.values()) if detail else list(found)

    def info(self, path, **_):
        path, first = self._strip_protocol(path).strip("/"), self.ls(path)[0]
        return first if first["name"] == path else {"name": path, "type": "directory", "size": 0}

    def cat_file(self, path, start=None, end=None, **_):
        self.before("read", path)
        if path not in self.objects:
            raise FileNotFoundError(path)
        return self.objects[path][0][start:end]

    def pipe_file(self, path, value, mode="overwrite", **_):
        self.before("write", path)
        if mode == "create" and path in self.objects:
            raise FileExistsError(path)
        self.objects[path] = value, next(self.generations)

    def rm_file(self, path):
        self.before("delete", path)
        self.objects.pop(path, None)

    def _open(self, path, mode="rb", **_):
        assert mode == "rb"
        return io.BytesIO(self.cat_file(path))

    def put_file(self, lpath, rpath, **_):
        self.pipe_file(rpath, Path(lpath).read_bytes())

    def get_file(self, rpath, lpath, **_):
        Path(lpath).write_bytes(self.cat_file(rpath))

    def cp_file(self, path1, path2, **_):
        self.pipe_file(path2, self.cat_file(path1))


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(MemoryBucket, "objects", {})
    for protocol in MemoryBucket.protocol:
        monkeypatch.setitem(_registry, protocol, MemoryBucket)
    return MemoryBucket

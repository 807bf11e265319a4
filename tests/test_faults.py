"""Faults whose correction spans several packages."""

import json
import shutil

import pytest

import bertjax
from bertjax.base.notices import notice
from tests.support.helpers import REFERENCE, ROOT

BERT = REFERENCE / "hf-safetensors/model"


def test_a_row_that_fails_after_reading_keeps_its_line(cli, tmp_path):
    (tmp_path / "a.txt").write_text("my [MASK]\nno mask\n[MASK] card\n")
    lines = cli("predict", BERT, tmp_path / "a.txt", "data.skip_bad_rows=true").lines
    assert [list(line) for line in lines] == [["masks"], ["error"], ["masks"]]


def test_a_skipped_query_keeps_its_line(cli, tmp_path):
    (tmp_path / "support.csv").write_text("text,label\nmy card,card\na refund,refund\n")
    (tmp_path / "asked.jsonl").write_text('{"text": "my card"}\n{"text": null}\n{"text": "a refund"}\n')
    files = "--support", tmp_path / "support.csv", "--queries", tmp_path / "asked.jsonl"
    lines = cli("faq", BERT, *files, "data.skip_bad_rows=true").lines
    assert [line.get("label") or list(line) for line in lines] == ["card", ["error"], "refund"]


def test_load_takes_a_subfolder(tmp_path):
    shutil.copytree(BERT, tmp_path / "encoder")
    assert bertjax.load(tmp_path, subfolder="encoder").config == bertjax.load(BERT).config


def test_a_notice_sends_no_escape_code(capsys):
    notice("\x1b[2J")
    assert capsys.readouterr().err == "notice: \\x1b[2J\n"


def test_a_stored_reranker_remembers_its_columns(tmp_path):
    model = bertjax.load(ROOT / "tests/stored/model_v2_rerank")
    [answer] = model.predict([{"body": "a refund", "ask": "my card"}])
    assert answer["score"] == pytest.approx(-0.486654, abs=1e-5)
    model.save(tmp_path / "copy")
    assert json.loads((tmp_path / "copy/bertjax.json").read_text())["version"] == 3

import json

import pytest

import bertjax
from tests.formats.samples import roberta_tokenizer
from tests.support.helpers import results

SMALL = {"num_layers": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}


@pytest.mark.slow
def test_a_run_that_began_with_joined_lines_resumes_with_them(tmp_path, capsys):
    roberta_tokenizer(tmp_path / "roberta")
    (tmp_path / "text.txt").write_text("the cat sat\non the mat\n" * 20)
    run = {"task": "pretrain", "model": "tiny", "architecture": SMALL, "tokenizer.source": tmp_path / "roberta"}
    run |= {"data.train": tmp_path / "text.txt", "data.max_length": 16, "output": tmp_path / "run"}
    run |= {"train.steps": 2, "train.batch_size": 4}
    bertjax.train(run, {"corpus.line_breaks": False}, callbacks=[lambda event: event.step == 1])
    path = tmp_path / "run/checkpoints/run.json"
    record = json.loads(path.read_text())
    del record["run"]["corpus.lines_apart"]
    record["run"]["corpus.line_breaks"] = True
    path.write_text(json.dumps(record))
    bertjax.train(run, {"train.steps": 3})
    assert results(tmp_path / "run")["train"]["resumed_from"] > 0
    assert "began with nothing between a document's lines" in capsys.readouterr().err

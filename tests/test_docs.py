import re
import shlex

import pytest

from tests.support.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_snippets(page, cli):
    """Its Python, in one namespace, and its `bertjax` commands."""
    namespace = {}
    for language, code in re.findall(
        r"^```(python|sh)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL
    ):
        if language == "python":
            exec(code, namespace)
        for command in re.findall(r"^bertjax (.*)", code, re.MULTILINE) if language == "sh" else []:
            ran = cli(*shlex.split(command, comments=True))
            assert ran.code == 0, ran.err
    return namespace


@pytest.fixture
def clone(tmp_path, monkeypatch):
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.hub
def test_the_readme_runs_and_its_quickstart_reaches_its_accuracy(cli, clone):
    model = run_snippets("README.md", cli)["model"]
    evaluation = model.evaluate("sample:support_test.csv")
    assert evaluation["examples"] >= 100 and evaluation["accuracy"] >= 0.8
    assert model.predict(["Where is my parcel? It should be here by now."])[0]["label"] == "delivery"


@pytest.mark.hub
def test_the_tour_runs(cli, clone):
    names = run_snippets("docs/tour.md", cli)
    entities = names["tagger"].predict(["Ada moved to Oslo"])[0]["entities"]
    assert [(entity["text"], entity["label"]) for entity in entities] == [("Ada", "PER"), ("Oslo", "LOC")]
    assert names["answer"]["ranking"][0]["label"] == "delivery" and (clone / "runs/tour_onnx/model.onnx").exists()


@pytest.mark.hub
def test_the_library_page_runs(cli, clone):
    names = run_snippets("docs/library.md", cli)
    assert names["outputs"].attentions[0].shape == (2, 2, 7, 7) and names["state"].step == 3
    assert names["tuned"].evaluate("sample:support_test.csv")["accuracy"] > 0.5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

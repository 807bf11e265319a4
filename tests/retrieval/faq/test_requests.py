import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import bertjax
from bertjax import BertjaxError, FaqPipeline, FaqPreprocessor
from bertjax.retrieval.faq.pipeline import _mgimn, _mgimn_support, _relation
from tests.formats.samples import public
from tests.retrieval.faq.samples import (
    BERT,
    COSINE,
    MGIMN,
    RELATION,
    REQUEST,
    TEXTS,
    assert_same_response,
    random_request,
)

LONG = "where is my order " * 9


def support(*labels):
    return [{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=False)]


def test_the_preprocessors_arrays(model):
    examples = [{"text": "my card", "label": "b"}, {"text": "card", "label": "a"}, {"text": "is", "label": "b"}]
    request = {"query_set": "where is my card", "support_set": examples, "query_label": ["b"]}
    inputs = FaqPreprocessor(model)(request)
    assert {name: array.tolist() for name, array in inputs.items()} == {
        "query": [[2, 14, 7, 9, 21, 3]],
        "query_attention_mask": [[1] * 6],
        "support": [[2, 21, 3, 0, 0, 0], [2, 9, 21, 3, 0, 0], [2, 7, 3, 0, 0, 0]],
        "support_attention_mask": [[1, 1, 1, 0, 0, 0], [1, 1, 1, 1, 0, 0], [1, 1, 1, 0, 0, 0]],
        "support_labels": [0, 1, 1],
        "labels": [1],
    }
    assert (inputs.get_label(0), inputs.get_label(1)) == ("a", "b")
    with pytest.raises(BertjaxError, match="from 0 to 1, not to -1"):
        inputs.get_label(-1)
    even = FaqPreprocessor(model, pad_support=True)(request)
    assert even["support_labels"].tolist() == [0, 0, 1, 1]
    np.testing.assert_array_equal(even["support"], inputs["support"][[0, 0, 1, 2]])


def test_only_an_imported_model_drops_sep(model):
    ours, theirs = (FaqPreprocessor(one).batch_encode([LONG, "my card"], 6) for one in (model, COSINE / "model"))
    order = model.tokenizer.id_of("order")
    assert ours["input_ids"].tolist() == [[2, 14, 7, 9, order, 3], [2, 9, 21, 3, 0, 0]]
    assert theirs["input_ids"].tolist() == [[2, 14, 7, 9, order, 14], [2, 9, 21, 3, 0, 0]]
    assert model(**ours).last_hidden_state.shape == (2, 6, 16)


def test_any_encoder_scores_by_the_cosine_to_each_mean(model):
    request = random_request(3, [2, 1, 3])
    queries, examples = model.embed(request["query_set"]), model.embed([one["text"] for one in request["support_set"]])
    for query, ranking in zip(queries, FaqPipeline(model)(request)["output"], strict=True):
        means = [part.mean(0) for part in np.split(examples, [2, 3])]
        cosines = [query @ mean / np.linalg.norm(query) / np.linalg.norm(mean) for mean in means]
        assert [one["label"] for one in ranking] == np.argsort(cosines)[::-1].tolist()
        assert [one["score"] for one in ranking] == pytest.approx(sorted(cosines, reverse=True), abs=1e-5)


def test_keys_can_be_renamed_in_python_and_on_the_command_line(model, cli, monkeypatch):
    keys = {"query_set": "q", "support_set": "s", "text_in_support_set": "t", "label_in_support_set": "l"}
    renamed = {
        "q": REQUEST["query_set"],
        "s": [{"t": one["text"], "l": one["label"]} for one in REQUEST["support_set"]],
    }
    expected = FaqPipeline(model, max_length=6)(REQUEST)
    assert_same_response(FaqPipeline(model, max_length=6, **keys)(renamed), expected)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(json.dumps(renamed).encode())))
    ran = cli("faq", BERT, "-", {f"faq.{key}": name for key, name in keys.items()}, "data.max_length=6")
    assert_same_response(ran.lines[0], expected)
    with pytest.raises(BertjaxError, match="did you mean 'query_set'"):
        FaqPipeline(model, queryset="q")


def test_labels_keep_their_types_and_numbers_sort_first(model, capsys):
    request = {"query_set": ["a", "my"], "support_set": support("b", 10, 9, "10", "a"), "query_label": ["9", "c"]}
    inputs = FaqPreprocessor(model)(request)
    assert inputs.label_names == (9, 10, "a", "b")
    assert inputs["support_labels"].tolist() == [0, 1, 1, 2, 3] and inputs["labels"].tolist() == [0, -1]
    notices = capsys.readouterr().err
    assert "'10' come as numbers and as strings" in notices and "'c', which no support example has" in notices
    assert {one["label"] for one in FaqPipeline(model)(request)["output"][0]} == {9, 10, "a", "b"}


@pytest.mark.parametrize("case", [COSINE, RELATION, MGIMN], ids=lambda case: case.name)
def test_requests_of_any_size_share_shapes_and_no_state(case):
    pipeline, programs = FaqPipeline(case / "model"), (_relation, _mgimn, _mgimn_support)
    compiled = sum(one._cache_size() for one in programs)
    sizes = [[1], [1, 1], [3, 1, 2], [2] * 5, [4] * 8]
    requests = [random_request(seed + 1, counts, seed) for seed, counts in enumerate(sizes)]
    responses = [pipeline(request) for request in requests]
    for request, response, counts in zip(requests, responses, sizes, strict=True):
        assert [len(ranking) for ranking in response["output"]] == [len(counts)] * len(request["query_set"])
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(pipeline, requests[::-1])) == responses[::-1]
    alone = pipeline(requests[-1] | {"query_set": requests[-1]["query_set"][-1]})
    assert_same_response(alone, {"output": responses[-1]["output"][-1:]})
    assert pipeline(requests[0] | {"query_set": []}) == {"output": []}
    assert sum(one._cache_size() for one in programs) - compiled <= 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"support_set": []}, "support_set is empty"),
        ({"support_set": {"text": "a", "label": "b"}}, "support_set must be a list"),
        ({"support_set": ["a"]}, r"support_set\[0\] must be an object with the key 'text'"),
        ({"support_set": [{"text": "a"}]}, r"support_set\[0\] has no 'label' among 'text'; faq.label_in_support_set"),
        ({"support_set": [{"text": None, "label": 1}]}, r"the text of support_set\[0\] must be a string"),
        *(
            ({"support_set": support(1, bad)}, r"the label of support_set\[1\]")
            for bad in (None, True, " ", [1], np.nan)
        ),
        ({"query_set": None}, "query_set must be a list"),
        ({"query_set": ["a", 1]}, r"query_set\[1\] must be a string"),
        ({"query_set": "\ud800"}, r"query_set\[0\] must be a string"),
        ({"query_label": ["account"]}, "query_label has 1 labels for 4 queries"),
    ],
)
def test_a_bad_request_says_what_is_wrong(model, change, message):
    with pytest.raises(BertjaxError, match=message):
        FaqPipeline(model)(REQUEST | change)


def test_the_command_line_names_a_bad_request_file(cli, tmp_path):
    for content, message in ("{", " is not valid JSON"), ("[]", ": the request must be an object"):
        (tmp_path / "request.json").write_text(content)
        assert f"request.json{message}" in cli("faq", BERT, tmp_path / "request.json").error


def test_chinese_with_berts_vocabulary():
    model = bertjax.load("tiny", {"tokenizer.source": public("bert-base-chinese/vocab.txt")})
    assert FaqPreprocessor(model).batch_encode("你好")["input_ids"].tolist() == [[101, 872, 1962, 102]]


@pytest.mark.hub
def test_chinese_with_xlm_robertas_tokenizer():
    pipeline = FaqPipeline("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
    examples = [
        {"text": "我忘记密码了", "label": "密码"},
        {"text": "我的包裹到哪里了？快递已经晚了三天", "label": "物流"},
    ]
    request = {"query_set": ["在哪里修改密码？", "where is my parcel?"], "support_set": examples}
    inputs = pipeline.preprocessor(request)
    ids, mask = inputs["support"][0], inputs["support_attention_mask"][0]
    assert (ids[0], ids[mask == 1][-1], set(ids[mask == 0])) == (0, 2, {1})  # <s>, </s> and <pad>
    assert [ranking[0]["label"] for ranking in pipeline(request)["output"]] == ["密码", "物流"]

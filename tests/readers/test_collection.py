import json

import pytest

from bertjax import BertjaxError, DataConfig
from bertjax.core.data_config import Listed
from bertjax.readers.collection import check_judged, holds_pairs, read_corpus, read_judged, read_qrels, read_queries
from bertjax.readers.records import read_matches

TEXTS = {"007": "Cards Mine is lost & gone", "d2": "NA"}
CORPORA = {
    "beir.jsonl": '{"_id": "007", "title": "Cards", "text": "Mine is lost & gone", "metadata": {}}\n'
    '{"_id": "d2", "title": "", "text": "NA"}\n',
    "pyserini.jsonl": '{"id": "007", "contents": "Cards Mine is lost & gone"}\n{"id": "d2", "contents": "NA"}\n',
    "marco.tsv": "007\tCards Mine is lost & gone\nd2\tNA\n",
    "bare.csv": "007,Cards Mine is lost & gone\nd2,NA\n",
    "table.csv": "Body;Title;Doc ID\nMine is lost & gone;Cards;007\nNA;;d2\n",
    "news.xml": '<?xml version="1.0"?>\n<news>\n<DOC id="007" type="story"><HEADLINE>Cards</HEADLINE><!-- <DOC> -->\n'
    '<![CDATA[Mine is lost & gone]]></DOC>\n<DOC id="d2">NA <!-- left open</DOC></news>',
    "trec.sgml": "<DOC>\n<DOCNO> 007 </DOCNO>\n<HEAD>Cards</HEAD>\n<TEXT>\nMine is <B>lost</B>\n&amp; gone</TEXT>\n"
    "</DOC><DOC><DOCNO>d2</DOCNO>NA</DOC>\n",
}
QUERIES = {
    "beir.jsonl": '{"_id": 51, "text": "lost card"}\n',
    "marco.tsv": "51\tlost card\n",
    "spreadsheet.tsv": "51;lost card;\n",
    "table.csv": "qid,query\n51,lost card\n",
    "topics": "<top>\n<num> Number: 051\n<title> Topic: lost card\n\n<desc> Description:\nWhat to do?\n</top>\n",
    "web.txt": '<?xml version="1.0"?>\n<!DOCTYPE track [\n  <!ELEMENT track (topic)*>\n]>\n'
    '<!-- Each is a\n<topic> -->\n<track>\n<topic number="51" type="single">\n<query>lost <b>card</b></query>\n'
    '<subtopic number="1">Why?</subtopic>\n</topic>\n</track>\n',
    "cacm.txt": "<DOC>\n<DOCNO> 51 </DOCNO>\n\n lost card\n\n</DOC>\n",
    "microblog.txt": "<top>\n<num> Number: MB051 </num>\n<title> lost card </title>\n"
    "<querytweettime> 3 </querytweettime>\n</top>\n",
    "ntcir.xml": "<queries>\n<query>\n<qid>51</qid>\n<content>lost card</content>\n</query>\n</queries>\n",
    "prefaced.txt": "Topics of this year\n\n<top>\n<num>51</num><title>lost card</title></top>\n",
    "topics.xml": '<topics>\n<topic number="51">\n<query>lost card</query>\n<question>Why?</question></topic></topics>',
}
QRELS = {
    "beir.tsv": "query-id\tcorpus-id\tscore\n1\t007\t2\n1\td2\t0\nq2\td2\t1\n",
    "trec.txt": "1 0 007  2\n1 Q0 d2 0\n\nq2 0 d2 1\n",
    "marco.tsv": "1\t0\t007\t2\n1\t0\td2\t0\nq2\t0\td2\t1\n",
    "bare.csv": "1,007,2\n1,d2,0\nq2,d2,1\n",
    "table.csv": "relevance,docno,qid\n2.0,007,1\n0,d2,1\n1,d2,q2\n",
    "hub.jsonl": '{"query-id": 1, "corpus-id": "007", "score": 2.0}\n{"query-id": 1.0, "corpus-id": "d2", "score": 0}\n'
    '{"query-id": "q2", "corpus-id": "d2", "score": 1}\n',
}


@pytest.fixture
def file(tmp_path):
    def write(name, content):
        (tmp_path / name).write_text(content)
        return [str(tmp_path / name)]

    return write


@pytest.mark.parametrize("name", CORPORA)
def test_a_corpus_reads_the_same_in_every_layout(name, file):
    assert read_corpus(file(name, CORPORA[name])) == TEXTS


@pytest.mark.parametrize("name", QUERIES)
def test_queries_read_the_same_in_every_layout(name, file):
    assert read_queries(file(name, QUERIES[name])) == {"51": "lost card"}


@pytest.mark.parametrize("name", QRELS)
def test_judgements_read_the_same_in_every_layout(name, file):
    assert read_qrels(file(name, QRELS[name])) == {"1": {"007": 2, "d2": 0}, "q2": {"d2": 1}}


def test_columns_can_be_named(file):
    table = file("table.csv", "sku,title,blurb,text\nx1,Cards,a card,no\n")
    assert read_corpus(table, DataConfig(text="blurb"), "sku") == {"x1": "a card"}
    assert read_queries(file("topics", QUERIES["topics"]), DataConfig(text="desc")) == {"51": "What to do?"}


@pytest.mark.parametrize("name", ["a.txt", "a.tsv", "a.qa.csv"])
@pytest.mark.parametrize("answers", ["['late', 'lost']", '["late", "lost"]', '"[""late"", ""lost""]"'])
def test_answers_beside_questions_are_no_part_of_them(name, answers, file):
    content = f"where, now, is my card\t{answers}\nhow do i pay\t['card']\n"
    assert read_queries(file(name, content)) == {"0": "where, now, is my card", "1": "how do i pay"}


def test_documents_with_an_address_and_a_title(file):
    content = "D1\thttp://a.example/1\tCards\tMine is lost\nD2\thttp://a.example/2\t\tWe pay it back\n"
    assert read_corpus(file("a.tsv", content)) == {"D1": "Cards Mine is lost", "D2": "We pay it back"}


def test_an_id_may_be_a_path(file):
    assert read_corpus(file("a.jsonl", '{"meta": {"key": 7}, "text": "a"}'), id_column="meta.key") == {"7": "a"}


def test_queries_numbered_with_colons(file):
    assert read_queries(file("a.txt", "7:1:lost card\n8:2:pay: how\n")) == {"7": "lost card", "8": "pay: how"}
    assert read_queries(file("a.txt", "9:30 tea\n10:15 more\n")) == {"0": "9:30 tea", "1": "10:15 more"}


@pytest.mark.parametrize("name", ["a.tsv", "a.txt"])
@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize(
    "text", ["Bring a passport, ID, or licence", "You can call, text, or email us", "Send the id, text, title", "a; id"]
)
def test_a_word_between_commas_is_no_header(name, place, text, file):
    texts = ["Cards arrive soon", "Refunds take five days", "It is late"]
    texts.insert(place, text)
    expected = {str(number): text for number, text in enumerate(texts, 1)}
    assert read_corpus(file(name, "".join(f"{key}\t{text}\n" for key, text in expected.items()))) == expected
    assert list(read_corpus(file("plain.txt", "\n".join(texts))).values()) == texts


@pytest.mark.parametrize(("read", "files"), [(read_corpus, CORPORA), (read_queries, QUERIES), (read_qrels, QRELS)])
@pytest.mark.parametrize("blank", [" ", "\t", " \t "])
def test_a_line_of_spaces_changes_nothing(read, files, blank, file):
    for name, content in files.items():
        expected = read(file(name, content))
        lines = content.splitlines()
        for place in range(len(lines) + 1):
            assert read(file(name, "\n".join([*lines[:place], blank, *lines[place:], ""]))) == expected, (name, place)


def test_triples_of_ids(file):
    corpus = file("corpus.tsv", "400\ta late card\n500\ta refund\n600\ta fee\n")
    data = DataConfig(corpus=tuple(corpus), queries=tuple(file("queries.tsv", "1\tmy card\n")))
    triples = file("triples.tsv", "1\t400\t500\n1\t400\t600\n")
    expected = [("my card", "a late card", "a refund"), ("my card", "a late card", "a fee")]
    assert [record.text for record in read_judged(triples, data)] == expected
    assert read_qrels(triples) == {"1": {"400": 1}}
    with pytest.raises(BertjaxError, match=r"'700' is not in the corpus.*add the header"):
        list(read_judged(file("a.tsv", "1\t400\t700\n"), data))
    assert read_qrels(file("a.tsv", "query-id\tcorpus-id\tscore\n1\t400\t700\n")) == {"1": {"400": 700}}


def test_lists_of_ids(file):
    row = {"query_id": 1, "query_text": "q", "positive_document_ids": ["a", "b"], "negative_document_ids": ["c", "d"]}
    rows = file("train.jsonl", json.dumps(row))
    with pytest.raises(BertjaxError, match=r"set data\.corpus .* data\.queries to this one"):
        list(read_matches(rows, DataConfig(), labelled=True))
    corpus = file("corpus.csv", "docid,text\na,A\nb,B\nc,C\nd,D\n")
    data = DataConfig(corpus=tuple(corpus), queries=tuple(rows))
    assert not holds_pairs(rows[0], data)
    assert [record.text for record in read_judged(rows, data)] == [("q", "A", "C", "D"), ("q", "B", "C", "D")]


def test_rows_with_no_id_are_numbered_and_a_skipped_one_keeps_its_number(file):
    assert read_corpus(file("lines.txt", "Hello, world\nGoodbye, all\n")) == {"0": "Hello, world", "1": "Goodbye, all"}
    broken = file("broken.jsonl", '{"text": "a"}\n{"text": null}\n{"text": "c"}\n')
    assert read_corpus(broken, DataConfig(skip_bad_rows=True)) == {"0": "a", "2": "c"}
    assert read_qrels([Listed([("q", "d")])]) == {"q": {"d": 1}}


@pytest.mark.parametrize(
    ("read", "name", "content", "message"),
    [
        (read_corpus, "a.csv", "id,text\n1,a\n1,b\n", "a.csv:3: two different documents have the id '1'"),
        (read_corpus, "a.csv", "id,text\n,a\n", "a.csv:2: 'id' is empty"),
        (read_corpus, "a.csv", "id,name\n1,a b\n2,c d\n", "no text column"),
        (read_queries, "a.tsv", "My queries\t\n1\ta\n2\tb\n", "a.tsv:1: .* 'My queries' does not look like an id"),
        (read_corpus, "a.jsonl", "", "no documents"),
        (read_corpus, "a.txt", "<DOC><DOCNO>1</DOCNO>\n<DOC><DOCNO>2</DOCNO></DOC>", "a.txt:1: <doc> is not closed"),
        (read_qrels, "a.txt", "1 0 d 1\n1 0 d 2\n", "a.txt:2: 'd' has the grades 1 and 2"),
        (read_qrels, "a.txt", "1 d7 L0\n", "the grade is 'L0'"),
        (read_qrels, "a.txt", "1 0 d 0.5\n", "the grade is '0.5', not a whole number"),
        (read_qrels, "a.txt", "1 Q0 d 1 0.5 run\n", "this one has 6 cells"),
        (read_qrels, "a.csv", "qid,docid,mark\n1,d,0\n", "no grades among"),
    ],
)
def test_a_bad_file_is_named_with_its_line(read, name, content, message, file):
    with pytest.raises(BertjaxError, match=message):
        read(file(name, content))


def test_ids_that_do_not_meet_are_named(capsys):
    qrels = {"1": {"a": 1, "b": 1}, "2": {"a": 1}}
    with pytest.raises(BertjaxError, match="no query is judged"):
        check_judged(qrels, ["q1"], ["a"])
    with pytest.raises(BertjaxError, match="no document is judged"):
        check_judged(qrels, ["1"], ["0"])
    check_judged(qrels, ["1"], ["a"])
    said = capsys.readouterr().err
    assert "do not count: '2'" in said and "never found: 'b'" in said

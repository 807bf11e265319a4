import gzip
import json
import zipfile
from types import SimpleNamespace

import cramjam
import openpyxl
import pyarrow.parquet
import pytest

from bertjax import BertjaxError
from bertjax.core.run_config import read_run_config
from bertjax.readers.choice_records import read_choices
from bertjax.readers.records import read_matches, read_records, read_scored
from bertjax.readers.tag_records import read_tagged
from bertjax.tasks.labels import choose_labels, match_labels, with_names

EXAMPLES = [("a", "x"), ("b", "y")]


def workbook(path, *sheets, merged=()):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    for cells in merged:
        book.worksheets[0].merge_cells(cells)
    book.save(path)


@pytest.mark.parametrize("plain_rows", [0, 9000])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("gbk", "我的卡在哪里"),
        ("gbk", "你好"),
        ("cp950", "我的卡在哪裡，我要退款"),
        ("cp932", "私のカードはどこですか"),
        ("cp949", "내 카드는 어디에 있나요"),
        ("cp1251", "Где моя карта"),
        ("cp1252", "it’s"),
        ("cp1252", "não há ação"),
        ("cp1250", "Gdzie jest moja przesyłka, którą zamówiłem w środę?"),
        ("cp1254", "Siparişim nerede? Şifremi değiştirmek istiyorum"),
        ("cp1253", "Πού είναι το δέμα μου"),
        ("cp932", "C:\\カード\\請求書はどこですか"),
    ],
)
def test_a_guessed_encoding_is_named(read, capsys, encoding, text, plain_rows):
    content = "text,label\n" + "my card,a\n" * plain_rows + f'"{text}",b\n'
    assert read("a.csv", content.encode(encoding))[-1] == (text, "b")
    assert capsys.readouterr().err.count("set data.encoding") == 1


def test_an_encoding_is_told_by_more_than_its_first_accent(read):
    polish = "Proszę o zwrot pieniędzy za przesyłkę"
    content = "text,label\ncafé,a\n" + "my card,a\n" * 9000 + f"{polish},b\n" * 3
    assert read("a.csv", content.encode("cp1250"))[-1] == (polish, "b")


def test_a_stated_encoding_is_not_guessed(read, capsys):
    assert read("a.csv", "text,label\nżółć,a\n".encode("cp1250"), encoding="cp1250") == [("żółć", "a")]
    assert read("b.csv", "text,label\né,a\n".encode("utf-8-sig"), encoding="utf-8") == [("é", "a")]
    assert not capsys.readouterr().err
    with pytest.raises(BertjaxError, match=r"a\.csv:2: this is not utf-8 text"):
        read("a.csv", None, encoding="utf-8")
    for name in "klingon", "hex":
        with pytest.raises(BertjaxError, match=r"data\.encoding"):
            read_run_config({"data.encoding": name})


@pytest.mark.parametrize(("name", "mark"), [("a.csv", ","), ("a.tsv", "\t")])
def test_line_endings_inside_a_cell_are_kept(read, name, mark):
    assert read(name, f'text{mark}label\r\n"a\r\nb\rc\nd"{mark}x\r\n') == [("a\r\nb\rc\nd", "x")]


@pytest.mark.parametrize(
    "table",
    [
        {"text": {"7": "a", "3": "b"}, "label": {"3": "y", "7": "x"}},
        {"7": {"text": "a", "label": "x"}, "3": {"text": "b", "label": "y"}},
        {"columns": ["text", "label"], "index": [7, 3], "data": [["a", "x"], ["b", "y"]]},
    ],
    ids=["columns", "index", "split"],
)
def test_json_as_pandas_writes_it(read, table):
    assert read("a.json", json.dumps(table)) == EXAMPLES


def test_a_workbook_with_a_cover_sheet_and_texts_like_formulas(read, tmp_path):
    rows = [("=) thanks", "x"), ("a_x000D_\nb", "y")]
    workbook(tmp_path / "a.xlsx", [], [["This book holds our tickets"]], [("text", "label"), *rows])
    assert read("a.xlsx", None) == [("=) thanks", "x"), ("a\r\nb", "y")]


def test_a_merged_cell_holds_for_each_of_its_rows(read, tmp_path):
    pairs = [("a", "x"), ("b", "x"), ("c", "y"), ("d", "y"), ("e", "y"), ("f", "z")]
    rows = [("Our answers",), ("question", "answer"), *pairs, (), ("g", "z")]
    workbook(tmp_path / "a.xlsx", rows, merged=["A1:B1", "B3:B4", "B5:B7", "A8:A9", "B8:B9"])
    assert read("a.xlsx", None, read_matches) == [(pair, None) for pair in [*pairs, ("g", "z")]]


def test_a_heading_across_a_table_is_no_example(read, tmp_path):
    workbook(tmp_path / "a.xlsx", [("question", "answer"), ("a", "x"), ("Billing",), ("b", "y")], merged=["A3:B3"])
    with pytest.raises(BertjaxError, match=r"a\.xlsx:3: 'answer' is merged .*skip_bad_rows"):
        read("a.xlsx", None, read_matches)
    assert read("a.xlsx", None, read_matches, skip_bad_rows=True) == [(pair, None) for pair in EXAMPLES]


def test_a_formula_gives_its_saved_value(read, tmp_path):
    workbook(tmp_path / "a.xlsx", [("text", "score"), ("a", "=1+2")])
    with zipfile.ZipFile(tmp_path / "a.xlsx") as old, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"</f><v></v>", b"</f><v />").replace(b"<v />", b"<v>3</v>"))
    assert read("b.xlsx", None, read_scored) == [("a", 3)]


def test_a_blank_row_of_one_column_is_an_empty_text(read, tmp_path):
    workbook(tmp_path / "a.xlsx", [["text"], ["a"], [], [], ["b"]])
    table = "text\r\na\r\n\r\n\r\nb\r\n\r\n"
    for name, content in ("a.csv", table), ("b.csv", table.replace("\r", "\r\r")), ("a.xlsx", None):
        assert [text for text, _ in read(name, content, labelled=False)] == ["a", "", "", "b"]


def test_a_small_file_may_not_unpack_to_a_huge_one(read, tmp_path, monkeypatch):
    monkeypatch.setattr("bertjax.readers.decoding.RECORD_LIMIT", 10_000)
    lines = (b"a" * 999 + b"\n") * 2000
    options = {"compression": "zstd", "use_dictionary": False}
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a" * 2_000_000]}), tmp_path / "long.parquet", **options)
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a" * 999] * 2000}), tmp_path / "repeated.parquet")
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/sharedStrings.xml", lines)
    files = {"a.txt.gz": gzip.compress(lines), "a.txt.zst": bytes(cramjam.zstd.compress(lines))}
    for name in *files, "a.xlsx", "repeated.parquet", "long.parquet":
        if name == "long.parquet":
            monkeypatch.delattr(pyarrow.parquet.ParquetFile, "iter_batches")  # it is refused unopened
        with pytest.raises(BertjaxError, match=f"{name} unpacks from .* over the limit"):
            read(name, files.get(name), labelled=False)


class DataSet(list):
    features = {"text": SimpleNamespace(dtype="string"), "label": SimpleNamespace(names=["no", "maybe"])}  # noqa: RUF012


def test_class_labels_keep_their_names_and_their_order():
    data = read_run_config({"data.train": DataSet([{"text": "a", "label": 1}, {"text": "b", "label": 0}])}).data
    records = list(read_records(data.train, data, labelled=True))
    found = [record.label for record in records]
    assert found == ["maybe", "no"] and list(map(int, found)) == list(map(float, found)) == [1, 0]
    assert choose_labels(found, data, ("LABEL_0", "LABEL_1")) == ("no", "maybe")
    assert choose_labels(found, data, ("MAYBE", "NO")) == ("MAYBE", "NO")
    assert match_labels(("0", "1"), [record[1:] for record in records]) == {"no": 0, "maybe": 1}
    renamed = with_names(iter(records), read_run_config({"data.labels": ["bad", "good"]}).data)
    assert [record.label for record in renamed] == ["good", "bad"]
    assert [record.label for record in read_scored(data.train, data, labelled=True)] == [1, 0]


@pytest.mark.parametrize("wrap", [lambda one: {"feature": one, "_type": "List"}, lambda one: [one]])
def test_class_labels_in_parquet(read, tmp_path, wrap):
    features = {"ner_tags": wrap({"names": ["O", "B-PER"], "_type": "ClassLabel"})}
    table = pyarrow.table({"tokens": [["Zoë", "left"]], "ner_tags": [[1, 0]]})
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    assert read("a.parquet", None, read_tagged)[0][1] == ("B-PER", "O")


@pytest.mark.parametrize("prefix", ["", "option_"])
def test_options_go_on_past_the_letter_h(read, prefix):
    options = tuple(f"text {number}" for number in range(10))
    header = ",".join(prefix + letter for letter in "ABCDEFGHIJX")
    content = f"question,{header},answer\nq,{','.join(options)},other,J\n"
    assert read("a.csv", content, read_choices) == [(("q", options), 9)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", "word tag\na O\nb O\n\nword tag\nc O\nd O\n"),
        ("a.csv", "doc_id,sentence_id,word,tag\n1,0,a,O\n1,0,b,O\n2,0,c,O\n2,0,d,O\n"),
        (
            "a.jsonl",
            '{"sentence_id": 1, "word": "a", "tag": "O"}\n{"sentence_id": NaN, "word": "b", "tag": "O"}\n'
            '{"sentence_id": 2, "word": "c", "tag": "O"}\n{"sentence_id": NaN, "word": "d", "tag": "O"}\n',
        ),
    ],
)
def test_sentences_end_where_the_file_says(read, name, content):
    assert [words.text for words, _ in read(name, content, read_tagged)] == ["a b", "c d"]

"""Files as people save them."""

import json
import random
import re
from pathlib import Path

import pytest

from swiftrl.data.readers import text as text_files
from swiftrl.errors import UserError
from tests import tiny
from tests.data.reading import as_text, records, rows, splits, write

CLEAN = [{"query": f'{n}, caf\u00e9; "so"', "response": f"two\nlines {n}"} for n in range(12)]
EXPECTED = [{"messages": tiny.chat(*record.values())} for record in CLEAN]
JSONL, CSV = as_text("jsonl", CLEAN), as_text("csv", CLEAN)
SAVED = {
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "joined.jsonl": JSONL.replace("}\n", "}\n\ufeff").encode(),
    "crlf.jsonl": JSONL.replace("\n", "\r\n").encode(),
    "blank.jsonl": ("\n" + JSONL.replace("}\n", "}\n \n\n")).encode(),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "unmarked.jsonl": JSONL.encode("utf-16-be"),
    "array.jsonl": json.dumps(CLEAN).encode(),
    "pretty.jsonl": "\n".join(json.dumps(record, indent=2) for record in CLEAN).encode(),
    "lines.json": JSONL.encode(),
    "utf16.json": as_text("json", CLEAN).replace("\n", "\r\n").encode("utf-16"),
    "UPPER.CSV": CSV.encode("utf-8-sig"),
    "crlf.csv": CSV.replace("\n", "\r\n").encode(),
    "utf16.csv": as_text("tsv", CLEAN).encode("utf-16"),
    "semicolons.csv": as_text("csv", CLEAN, ";").encode(),
    "excel.csv": ("sep=;\n" + as_text("csv", CLEAN, ";")).encode(),
    "title.csv": ("Export, March\nquery\n\n" + CSV + "\n,\n").encode(),
    "header.csv": CSV.replace("query,response", " Query , RESPONSE,", 1).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_the_same_rows_as_the_clean_file(name):
    Path(name).write_bytes(SAVED[name])
    assert records(name) == EXPECTED


def test_an_unknown_encoding_names_the_flag_that_settles_it():
    Path("rows.csv").write_bytes(CSV.encode("cp1252"))
    with pytest.raises(UserError, match="--dataset_encoding"):
        records("rows.csv")
    assert records("rows.csv --dataset_encoding cp1252") == EXPECTED


def test_quotes_in_unquoted_tsv_are_text():
    Path("rows.tsv").write_text('query\tresponse\n"Go" he said\tit is 5" long\n')
    assert records("rows.tsv") == [{"messages": tiny.chat('"Go" he said', 'it is 5" long')}]


def test_a_text_file_is_a_document_a_line():
    Path("rows.txt").write_text("one\n\n two\n")
    assert [(row.line, row.messages[0]["content"]) for row in rows("rows.txt")] == [(1, "one"), (3, " two")]


def test_an_array_reads_the_same_wherever_its_blocks_end(monkeypatch):
    Path("rows.json").write_text(json.dumps(CLEAN, indent=2))
    for size in random.Random(0).sample(range(2, 200), 30):
        monkeypatch.setattr(text_files, "BLOCK", size)
        assert [(row.line, row.as_record()) for row in rows("rows.json")] == [
            (2 + 4 * n, r) for n, r in enumerate(EXPECTED)
        ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.json", as_text("json", CLEAN)[:-30], "cut.json:48: not valid JSON"),
        ("unclosed.json", as_text("json", CLEAN)[:-1], "not valid JSON"),
        ("quote.csv", 'query,response\na,b\n"c,d\ne,f\n', "quote.csv:3: a quote is not closed"),
        ("ragged.csv", "query,response\na,b,c\n", "ragged.csv:2: the row has more or fewer cells"),
        ("twice.csv", "query,Query\na,b\n", "twice"),
        ("empty.jsonl", "", "no usable rows"),
        ("empty.csv", "", "no usable rows"),
        ("fake.parquet", "text", "cannot be read"),
        ("sheet.xlsx", "text", "Save it as one of"),
        ("half.jsonl", '{"text": "\\ud83d"}', "surrogate"),
        ("deep.jsonl", '{"text": "a", "x": ' + "[" * 101 + "]" * 101 + "}", "nested over 100"),
        ("deeper.jsonl", '{"x": ' + "[" * 10**6 + "}", "nested over 100"),
        ("deeper.json", '[{"x": ' + "[" * 10**6, "nested over 100"),
    ],
    ids=lambda value: value[:16],
)
def test_damage_is_named(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(UserError, match=re.escape(message)):
        records(name)


def test_an_oversized_line_is_passed_over(monkeypatch):
    monkeypatch.setattr(text_files, "MAX_CHARACTERS", 200)
    write("rows.jsonl", [*CLEAN[:5], {"text": "x" * 1000}, *CLEAN[5:]])
    found = splits("rows.jsonl")
    assert [(skip["line"], skip["reason"]) for skip in found.skipped.records()] == [(6, text_files.TOO_LARGE)]
    assert [row.as_record() for row in found.train[0].rows()] == EXPECTED


def test_the_share_of_malformed_rows_that_stops_a_run():
    write("big.jsonl", CLEAN * 10)
    for bad, flags, stops in [(1, "", False), (2, "", True), (2, "--strict false", False), (1, "--strict true", True)]:
        Path("rows.jsonl").write_text("{oops\n" * bad + as_text("jsonl", CLEAN[: 10 - bad]))
        if stops:
            with pytest.raises(UserError, match="not valid JSON"):
                splits(f"big.jsonl rows.jsonl {flags}")
        else:
            assert len(splits(f"big.jsonl rows.jsonl {flags}").skipped) == bad


def test_a_folder_gives_its_training_files_and_a_subset_picks_others():
    write("set/data/train-00000.parquet", CLEAN[:4])
    write("set/data/train-00001.jsonl.gz", CLEAN[4:8])
    write("set/data/test-00000.csv", CLEAN[8:])
    for name in ("set/LICENSE.txt", "set/dataset_info.json", "set/.hidden.json"):
        Path(name).write_text("not data")
    assert records("set") == EXPECTED[:8]
    assert records("set:test") == EXPECTED[8:]

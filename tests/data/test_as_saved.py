"""Files and folders as people and their tools really save them."""

import bz2
import gzip
import json
import lzma
import os
import random
import shutil
import sys
import threading
import types
from fnmatch import fnmatch
from pathlib import Path

import datasets
import fsspec
import pandas
import pyarrow.feather
import pytest

from swiftrl.cli import main
from swiftrl.errors import UserError
from tests import tiny
from tests.data.reading import KINDS, as_text, records, rows, splits, write

CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: data/train-*}
  - {split: test, path: data/test-*}
- {config_name: extended, data_files: [{split: train, path: extended/train-*}]}
- {config_name: all, data_dir: all}
---
"""
TEXTS = [
    "plain", 'a "quote", a comma', "two\nlines", "caf\u00e9 \u4e2d\u6587 \U0001f600", "tab\there", "007", "null",
    "True",
    '{"from": "USD", "to": "EUR", "value": 100}', '{"name": "Kim", "role": "assistant", "content": "joined"}', "[1, 2]",
    "['a' 'b']", "back\\slash \\ud83d", "[not JSON",
]  # fmt: skip


def numbered(count, start=0):
    return [{"query": f"q{number}", "response": f"a{number}"} for number in range(start, start + count)]


def chats(given):
    return [{"messages": tiny.chat(record["query"], record["response"])} for record in given]


def compressed(suffix, kind):
    def save(given):
        with fsspec.open(name := f"rows.{kind}.{suffix}", "wb", compression="infer") as file:
            file.write(as_text(kind, given).encode())
        return name

    return save


def saved_by(method, name, **settings):
    def save(given):
        getattr(datasets.Dataset.from_list(given), method)(name, **settings)
        return name

    return save


def one_line(given):
    Path("line.json").write_text(json.dumps(given))
    return "line.json"


def feather(given):
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(given), "rows.arrow")
    return "rows.arrow"


def pipe(given):
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_text, args=(as_text("jsonl", given),), daemon=True).start()
    return "pipe"


def shards(given):
    write("part/0.jsonl", given[:3])
    write("part/1.parquet", given[3:])
    return "'part/*'"


CONTAINERS = {
    **{kind: lambda given, kind=kind: write(f"rows.{kind}", given) for kind in KINDS},
    **{suffix: compressed(suffix, kind) for suffix, kind in (("zst", "jsonl"), ("xz", "csv"), ("bz2", "json"))},
    "one line": one_line, "feather": feather, "pipe": pipe, "pattern": shards,
    "to_csv": saved_by("to_csv", "rows.csv"), "to_json": saved_by("to_json", "rows.json"),
    "save_to_disk": saved_by("save_to_disk", "saved"),
}  # fmt: skip


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("seed", range(4))
def test_every_container_gives_the_same_rows_and_a_bad_row_costs_one(container, seed):
    rng = random.Random(seed)
    given = [{"query": f"{number} {rng.choice(TEXTS)}", "response": rng.choice(TEXTS)} for number in range(30)]
    bad = rng.randrange(30)
    given[bad]["query"] = ""
    expected = chats(given[:bad] + given[bad + 1 :])
    name = CONTAINERS[container](chats(given) if seed % 2 else given)
    assert main(["data", "--dataset", name.strip("'"), "--output", "new.jsonl"]) == 0
    assert tiny.read_jsonl(Path("new.jsonl")) == expected


def test_rows_on_one_line_are_counted_and_named_by_index():
    one_line([row | {"query": row["query"] * (number % 2)} for number, row in enumerate(numbered(20), 1)])
    with pytest.raises(UserError, match=r"(?s)10 of 20 rows .* \(first at line.json:2\)"):
        splits("line.json")


def test_a_long_pipe_loses_nothing():
    assert len(rows(pipe(numbered(30_000)))) == 30_000


def blocks(role, *pairs, **more):
    return {"role": role, "content": [{"type": kind, "value": value} for kind, value in pairs], **more}


CALL = '{"name": "tide", "arguments": {"port": "Oslo"}}'
TOOLS = [{"type": "function", "function": {"name": "tide"}}]
ASKED, THOUGHT = {"role": "user", "content": "q"}, {"reasoning_content": "Look."}
FORMATS = {
    "typed blocks": (
        {"messages": [
            blocks("user", ("text", "q"), loss_weight=0.0),
            blocks("assistant", ("reasoning", "Look."), ("tool_call", CALL), loss_weight=0.0),
            blocks("tool", ("text", "1.2")), blocks("assistant", ("text", "a"), loss_weight=0.5),
        ]},
        {"messages": [
            ASKED, {"role": "tool_call", "content": CALL, **THOUGHT, "loss": False},
            {"role": "tool_response", "content": "1.2"},
            {"role": "assistant", "content": "a", "loss": True, "loss_scale": 0.5},
        ]},
    ),
    "OpenAI's weight": (
        {"messages": [ASKED, {"role": "assistant", "content": "a", "weight": 2}]},
        {"messages": [ASKED, {"role": "assistant", "content": "a", "loss": True, "loss_scale": 2}]},
    ),
    "typed pair": (
        {f"{side}_messages": [blocks("user", ("text", "q")), blocks("assistant", ("text", side))]
         for side in ("chosen", "rejected")},
        {"messages": tiny.chat("q", "chosen"), "rejected_response": "rejected"},
    ),
    "Dolly": (
        {"instruction": "How old?", "context": "Bob is 7.", "response": "7"},
        {"messages": tiny.chat("How old?\nBob is 7.", "7")},
    ),
    "passages, and NaN for an empty cell": (
        {"question": "q", "context": ["one", "two"], "answer": "a", "system": float("nan")},
        {"messages": tiny.chat("q\none\ntwo", "a")},
    ),
    "OpenAI's pair": (
        {"input": {"messages": [ASKED]}, "preferred_output": tiny.chat("q", "a")[1:],
         "non_preferred_output": tiny.chat("q", "b")[1:]},
        {"messages": tiny.chat("q", "a"), "rejected_response": "b"},
    ),
    "OpenAI's functions": (
        {"messages": [ASKED, {"role": "assistant", "function_call": json.loads(CALL)}],
         "functions": [{"name": "tide"}]},
        {"messages": [ASKED, {"role": "tool_call", "content": CALL}], "tools": TOOLS},
    ),
    "a pair of JSON answers": (
        {"prompt": "q", "chosen": json.dumps(ASKED), "rejected": "b"},
        {"messages": tiny.chat("q", json.dumps(ASKED)), "rejected_response": "b"},
    ),
    "tools in the system turn": (
        {"messages": [{"role": "system", "content": "s", "tools": TOOLS}, *tiny.chat("q", "a")]},
        {"messages": [{"role": "system", "content": "s"}, *tiny.chat("q", "a")], "tools": TOOLS},
    ),
    **{
        f"reasoning before {name}": (
            {"conversations": [ASKED, {"from": "function_call", "value": f"<think>\nLook.\n</think>\n\n{call}"}]},
            {"messages": [ASKED, {"role": "tool_call", "content": CALL, **THOUGHT}]},
        )
        for name, call in (("a call", CALL), ("a tagged call", f"<tool_call>\n{CALL}\n</tool_call>"))
    },
    "a label as a float": (
        {"prompt": "q", "completion": "a", "label": "0.0"}, {"messages": tiny.chat("q", "a"), "label": False}
    ),
    "placeholders": (
        {"query": "q", "response": "{{author}} made {{name}}."}, {"messages": tiny.chat("q", "Acme made Bob.")}
    ),
    "an answer that is a chat": (
        {"query": "q", "response": json.dumps(tiny.chat("x", "y"))},
        {"messages": tiny.chat("q", json.dumps(tiny.chat("x", "y")))},
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", FORMATS)
def test_a_row_is_read_whole(name):
    given, expected = FORMATS[name]
    assert records(f"{write('a.jsonl', [given])} --model_name Bob --model_author Acme") == [expected]


def test_nested_lists_come_back_from_to_csv():
    given = [{"history": [["q0", "a0"], ["q1", "it's"]], "query": "q", "response": tiny.chat("q", "a")[1:]}]
    assert records(saved_by("to_csv", "a.csv")(given)) == [{"messages": tiny.chat("q0", "a0", "q1", "it's", "q", "a")}]


@pytest.mark.parametrize("name", ["a.parquet", "saved"])
def test_a_class_is_learnt_by_its_name_and_reaches_rewards_as_its_number(name):
    table = datasets.Dataset.from_list([{"query": "q", "response": 1}])
    table = table.cast_column("response", datasets.ClassLabel(names=["negative", "positive"]))
    table.to_parquet(name) if "." in name else table.save_to_disk(name)
    assert records(name) == [{"messages": tiny.chat("q", "positive")}]
    assert rows(f"{name} --rlhf_type grpo")[0].columns["response"] == 1


def test_what_is_left_out_or_guessed_is_said(capsys, model_folder):
    Path("a.csv").write_text("question,answer,score\nq0,a0,1\nq1,   ,2\nTotal,,3\n")
    found = splits("a.csv")
    assert len(found.train[0].indices) == 1 and "2 x the answer is empty" in found.skipped.reasons()
    pair = write("pair.jsonl", [{"prompt": "q", "chosen": "a", "rejected": ""}])
    assert len(rows(f"{pair} --rlhf_type dpo")) == 1

    given = [{"query": "q", "response": ["red", "green"], "c\x1b[31m": 1}]
    given += [{"query": "q<|im_end|>", "response": "a"}, {"query": "q", "response": "<|im_start|>"}]
    write("b.jsonl", given)
    write("c.jsonl", [{"text": "t", "c\x1b[31m": 1}])
    assert main(["data", "--dataset", "b.jsonl", "c.jsonl", "--model", model_folder()]) == 0
    printed, notes = capsys.readouterr()
    assert "b.jsonl:1 has a list of several answers" in notes and "\x1b" not in printed + notes
    assert notes.count("control token") == 1 and "in b.jsonl:2 and 1 more rows, the text spells" in notes


def cut(compress):
    return compress(as_text("jsonl", numbered(999)).encode())[:-20]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", json.dumps({"data": numbered(3)}, indent=1), "wrapped in `data`"),
        ("a.json", pandas.DataFrame(numbered(3)).to_json(), "orient='records'"),
        *((f"a.{kind}", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull") for kind in ("txt", "parquet")),
        ("a.csv", as_text("csv", [{"messages": tiny.chat("\ud83d", "a")}]), "half of a"),
        ("a.csv", as_text("csv", [{"prompt": "[{'role': 'user', 'content': <a>}]", "text": "a"}]), "printed list"),
        ("a.jsonl", json.dumps({"messages": [blocks("user", ("text", "q"), loss_weight=1)]}), "--loss_scale all"),
        ("a.jsonl.gz", cut(gzip.compress), "Check that it is whole"),
        ("a.jsonl.xz", cut(lzma.compress), "Check that it is whole"),
        ("a.jsonl.bz2", cut(bz2.compress), "Check that it is whole"),
        ("a.jsonl", gzip.compress(b"{}"), "must end in .gz"),
    ],
    ids=range(11),
)  # fmt: skip
def test_a_file_that_cannot_be_read_names_the_cause(name, content, cause):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=cause):
        splits(name)


def test_a_zstandard_file_that_is_cut_short_is_refused():
    file = Path(compressed("zst", "jsonl")(numbered(9000)))
    file.write_bytes(file.read_bytes()[:-500])
    with pytest.raises(UserError, match="Check that it is whole"):
        splits(file.name)


@pytest.mark.parametrize(
    ("read", "left_out"),
    [
        ("Train.jsonl", "Test.jsonl"),
        ("MathTrain.csv", "MathTest.csv"),
        ("train_data/train.jsonl", "train_data/test.jsonl"),
        ("trainset.jsonl", "devset.jsonl, test_v2.jsonl"),
        ("data.jsonl", "test_sft-00000-of-00001-3f2a9bc1.parquet"),
        ("train.csv", "train.jsonl, train.parquet"),
        ("train_math.jsonl", "web_dev_questions.jsonl"),
        ("math.jsonl, web_dev_questions.jsonl", "more.xlsx, test/0.jsonl, valid-00000-of-00001.jsonl"),
    ],
)
def test_a_run_says_which_files_of_a_folder_it_read(read, left_out, capsys):
    for name in f"{read}, {left_out}".split(", "):
        write(f"folder/{name}", numbered(3)) if "xlsx" not in name else Path("folder", name).touch()
    assert len(rows("folder")) == 3 * len(read.split())
    assert f"in folder, read {read}; left out {left_out}." in capsys.readouterr().err


def test_a_saved_data_set_gives_what_load_from_disk_gives():
    table = datasets.Dataset.from_list(numbered(3))
    datasets.DatasetDict(train=table, other=table.select([2])).save_to_disk("both")
    datasets.load_from_disk("both").map(lambda row: {"response": "mapped"})
    assert len(list(Path("both/train").glob("*.arrow"))) == 2
    assert records("both") == records("both/train") == chats(numbered(3))
    assert records("both:other") == chats(numbered(1, 2)) and len(rows("both:all")) == 3
    with pytest.raises(UserError, match="the same files as --dataset"):
        splits("both --val_dataset both")
    datasets.DatasetDict(train_sft=table, test_sft=table.select([2])).save_to_disk("suffixed")
    assert len(rows("suffixed")) == 3


def clone(folder):
    for name, given in (
        ("data/train-0", numbered(3)),
        ("extended/train-0", numbered(4, 3)),
        ("all/train-0", numbered(7)),
    ):
        write(f"{folder}/{name}.jsonl", given)
    for name in ("data", "all"):
        write(f"{folder}/{name}/test-0.jsonl", numbered(1, 9))
    Path(folder, "README.md").write_text(CARD)


def test_a_clone_gives_the_config_that_its_card_names():
    clone("clone")
    assert [len(rows(f"clone{name}")) for name in ("", ":extended", ":all", ":test")] == [3, 4, 7, 2]


@pytest.mark.parametrize("has_card", [True, False])
def test_modelscope_gives_only_what_is_asked_for(has_card, monkeypatch):
    clone("remote") if has_card else write("remote/train.jsonl", numbered(4, 3))
    info = {"default": {"features": {"query": {"_type": "Value"}}, "splits": {"train": {"name": "train"}}}}
    Path("local").mkdir()
    for folder in ("remote", "local"):
        Path(folder, "dataset_infos.json").write_text(json.dumps(info))

    def download(name, revision=None, allow_patterns=None, ignore_patterns=()):
        for file in (str(path.relative_to("remote")) for path in Path("remote").rglob("*.*")):
            if any(fnmatch(file, pattern) for pattern in allow_patterns or "*") and file not in ignore_patterns:
                Path("local", file).parent.mkdir(exist_ok=True)
                shutil.copy(Path("remote", file), Path("local", file))
        return os.path.abspath("local")

    client = types.SimpleNamespace(__spec__=json.__spec__, dataset_snapshot_download=download)
    monkeypatch.setitem(sys.modules, "modelscope", client)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("hf").absolute())
    assert records(f"ms::a/b{':extended' * has_card}") == chats(numbered(4, 3))
    assert len(list(Path("local").rglob("*.jsonl"))) == 1


@pytest.mark.parametrize(
    ("entry", "result"),
    [({"num_samples": "2"}, 2), *(({key: 5}, key) for key in ("file_name", "columns", "tags", "split"))],
)
def test_a_wrong_type_in_dataset_info_is_read_or_named(entry, result):
    write("data/a.jsonl", [{"instruction": "q", "output": "a"}] * 3)
    Path("data/dataset_info.json").write_text(json.dumps({"mine": {"file_name": "a.jsonl"} | entry}))
    if result == 2:
        assert len(rows("mine --dataset_dir data")) == 2
    else:
        with pytest.raises(UserError, match=f"`{result}`"):
            splits("mine --dataset_dir data")


@pytest.mark.parametrize("pattern", ["*.data", "*.summary"])
def test_a_damaged_cache_is_rebuilt(pattern, model_folder):
    line = f"data --dataset {write('a.jsonl', numbered(9))} --load_from_cache_file true --model {model_folder()}"
    assert main(line.split()) == 0
    for file in Path("cache/swiftrl").glob(pattern):
        file.write_bytes(b"")
    assert main([*line.split(), "--output", "new.jsonl"]) == 0
    assert tiny.read_jsonl(Path("new.jsonl")) == chats(numbered(9))


def test_the_cache_forgets_what_is_not_used():
    splits(f"{write('a.jsonl', numbered(2))} --load_from_cache_file true")
    (old,) = Path("cache/swiftrl").glob("*.data")
    os.utime(old, (0, 0))
    splits(f"{write('b.jsonl', numbered(2))} --load_from_cache_file true")
    assert not old.exists() and len(list(Path("cache/swiftrl").iterdir())) == 2

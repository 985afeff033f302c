"""Names, subsets, counts, splits, plugins' data sets, workers and the cache."""

import json
import sys
import textwrap
import types
from pathlib import Path

import datasets
import pytest

from swiftrl.data import reading
from swiftrl.errors import UserError
from tests import tiny
from tests.data.reading import records, rows, splits, write

NUMBERED = [{"query": str(number), "response": "r"} for number in range(20)]


def numbers(selections):
    return [int(row.messages[0]["content"]) for selection in selections for row in selection.rows()]


def test_counts_draw_repeat_and_never_leak_into_validation():
    write("a.jsonl", NUMBERED)
    assert numbers(splits("a.jsonl#5").train) == numbers(splits("a.jsonl --max_samples 5").train) == [0, 1, 2, 3, 4]
    drawn = [numbers(splits(f"a.jsonl#5 --dataset_shuffle true --data_seed {seed}").train) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]
    repeated = numbers(splits("a.jsonl#45").train)
    assert (len(repeated), {repeated.count(number) for number in range(20)}) == (45, {2, 3})
    for flags, sizes in [
        ("a.jsonl#10 --split_dataset_ratio 0.25", (8, 2)),
        ("a.jsonl#50 --split_dataset_ratio 0.01", (49, 1)),
    ]:
        found = splits(f"{flags} --dataset_shuffle true")
        assert (len(numbers(found.train)), len(numbers(found.validation))) == sizes
        assert not set(numbers(found.train)) & set(numbers(found.validation))
    assert len(numbers(splits("a.jsonl a.jsonl#7 --val_size 4").validation)) == 4
    with pytest.raises(UserError, match="only 20 rows"):
        splits("a.jsonl --val_dataset a.jsonl#21")
    assert len(rows(write("odd:name#3.jsonl", NUMBERED))) == 20


@pytest.fixture
def hub(monkeypatch):
    """The real `datasets` library, on folders that stand where the hub's repositories would."""
    load, asked = datasets.load_dataset, []

    def load_local(path, **settings):
        asked.append((path, settings["name"]))
        return (
            load(f"hub/{path}", **settings, cache_dir="hub-cache")
            if Path("hub", path).exists()
            else load(path, **settings)
        )

    monkeypatch.setattr(datasets, "load_dataset", load_local)
    return asked


def test_a_hub_id_with_subsets_and_a_count(hub):
    write("hub/org/set/a/train.parquet", NUMBERED[:3])
    write("hub/org/set/b/train.parquet", NUMBERED[3:])
    configs = "".join(f"- config_name: {name}\n  data_files: {name}/*\n" for name in "ab")
    Path("hub/org/set/README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    assert numbers(splits("org/set:a").train) == [0, 1, 2]
    assert numbers(splits("hf::org/set:a/b#5").train) == [0, 1, 2, 3, 4]
    assert numbers(splits("org/set:b#2 --streaming").train) == [3, 4]
    with pytest.raises(UserError, match="--use_hf false"):
        splits("org/absent")


@pytest.mark.parametrize(
    ("spec", "counterpart", "record", "expected"),
    [
        (
            "swift/self-cognition:qwen3 --model_name Z E",
            "modelscope/self-cognition",
            {"query": "who", "response": "{{NAME}}", "tag": "en"},
            {"messages": tiny.chat("who /no_think", "<think>\n\n</think>\n\nE"), "tag": "en"},
        ),
        (
            "AI-ModelScope/alpaca-gpt4-data-zh",
            "llm-wizard/alpaca-gpt4-data-zh",
            {"instruction": "i", "input": "\u8f93\u5165\uff1ax", "output": "o"},
            {"messages": tiny.chat("i\nx", "o")},
        ),
        (
            "AI-ModelScope/LongAlpaca-12k",
            "Yukang/LongAlpaca-12k",
            {"instruction": "i", "input": None, "output": "Answer: o"},
            {"messages": tiny.chat("i", "o")},
        ),
        (
            "hjh0119/shareAI-Llama3-DPO-zh-en-emoji --rlhf_type dpo",
            "shareAI/DPO-zh-en-emoji",
            {"question": "q", "answer_zh": "z\ufe0f", "answer_en": "e"},
            {"messages": tiny.chat("q", "z"), "rejected_response": "e", "question": "q"},
        ),
    ],
)
def test_modelscope_ids_go_to_their_counterparts_and_clones_are_treated_alike(spec, counterpart, record, expected, hub):
    write(f"hub/{counterpart}/train.jsonl", [record])
    assert records(spec) == [expected]
    assert hub == [(counterpart, None)]
    write(f"clones/{spec.split()[0].split(':')[0].split('/')[1]}/rows.jsonl", [record])
    assert records(f"clones/{spec.partition('/')[2]}") == [expected]


def test_modelscope_is_asked_for_its_own_id(hub, monkeypatch):
    write("hub/downloaded/swift/self-cognition/train.jsonl", NUMBERED)
    client = types.ModuleType("modelscope")
    client.__spec__ = json.__spec__
    client.dataset_snapshot_download = lambda name, **wanted: f"downloaded/{name}"
    monkeypatch.setitem(sys.modules, "modelscope", client)
    assert len(rows("ms::swift/self-cognition")) == len(rows("swift/self-cognition --use_hf false")) == 20
    monkeypatch.setenv("USE_HF", "0")
    assert len(rows("modelscope/self-cognition")) == 20


@pytest.mark.parametrize("module", ["swift.dataset", "swift.llm"])
def test_registered_data_sets_and_their_preprocessors(module):
    write("pairs.csv", [{"s1": "a", "Answer": "1"}, {"s1": "drop", "Answer": "2"}, {"s1": "twice", "Answer": "3"}])
    write("talk.jsonl", [{"chat": [{"who": "asker", "said": "q"}, {"who": "helper", "said": "r"}]}])
    write("do.json", [{"instruction": "i", "input": "x", "output": "o"}])
    source = f"""
        from {module} import DatasetMeta, SubsetDataset, register_dataset
        from {module} import AlpacaPreprocessor, MessagesPreprocessor, ResponsePreprocessor, RowPreprocessor

        class Pairs(ResponsePreprocessor):
            def preprocess(self, row):
                if row["query"] == "drop":
                    return None
                row["query"] += "?"
                row = super().preprocess(row)
                row["messages"][-1]["content"] += "!"
                return [row, row] if "twice?" in str(row) else row

        class Joined(AlpacaPreprocessor):
            @classmethod
            def concat_inst_input(cls, instruction, input_):
                return instruction + input_

        class Raw(RowPreprocessor):
            def preprocess(self, row):
                return {{"query": row["input"], "response": row["missing"]}}

        talk = MessagesPreprocessor(
            columns={{"chat": "messages"}}, role_key="who", content_key="said",
            user_role="asker", assistant_role="helper"
        )
        pairs = Pairs(columns={{"s1": "query"}})
        register_dataset(DatasetMeta(dataset_name="pairs", dataset_path="pairs.csv", preprocess_func=pairs))
        register_dataset(DatasetMeta(dataset_path="talk.jsonl", preprocess_func=talk))
        subsets = [SubsetDataset("joined", preprocess_func=Joined()), SubsetDataset("raw", preprocess_func=Raw())]
        register_dataset(DatasetMeta(dataset_name="do", dataset_path="do.json", subsets=subsets))
    """
    Path("mine.py").write_text(textwrap.dedent(source))
    got = rows("pairs talk.jsonl do:joined --custom_register_path mine.py --dataset_num_proc 2")
    assert [row.messages for row in got] == [
        tiny.chat("a?", "1!"),
        *[tiny.chat("twice?", "3!")] * 2,
        tiny.chat("q", "r"),
        tiny.chat("ix", "o"),
    ]
    with pytest.raises(UserError, match="Choose, as in do:joined"):
        rows("do")
    with pytest.raises(UserError, match=r"KeyError: 'missing' at .*mine\.py"):
        rows("do:raw")


def test_custom_dataset_info():
    write("info/rows.jsonl", [{"q": "a", "r": "b"}])
    entry = {"dataset_name": "mine", "dataset_path": "rows.jsonl", "columns": {"q": "query", "r": "response"}}
    Path("info/sets.json").write_text(json.dumps([entry]))
    assert records("mine --custom_dataset_info info/sets.json") == [{"messages": tiny.chat("a", "b")}]


TAGS = {"role_tag": "by", "content_tag": "says", "user_tag": "me", "assistant_tag": "it"}


@pytest.mark.parametrize(
    ("entry", "record", "expected"),
    [
        (
            {},
            {"instruction": "i", "input": "x", "output": "o", "system": "undeclared"},
            {"messages": tiny.chat("i\nx", "o")},
        ),
        (
            {"columns": {"prompt": "q", "response": "a", "history": "before"}},
            {"q": "q", "a": "a", "answer": "other", "before": [["1", "2"]]},
            {"messages": tiny.chat("1", "2", "q", "a")},
        ),
        ({"columns": {"prompt": "text"}}, {"text": "t"}, {"messages": [{"role": "assistant", "content": "t"}]}),
        (
            {"ranking": True, "columns": {"prompt": "question", "chosen": "good", "rejected": "bad"}},
            {"question": "q", "good": "g", "bad": "b", "output": "unused"},
            {"messages": tiny.chat("q", "g"), "rejected_response": "b"},
        ),
        (
            {
                "formatting": "sharegpt",
                "ranking": True,
                "tags": TAGS,
                "columns": {"chosen": "chosen", "rejected": "rejected"},
            },
            {
                "conversations": [{"by": "me", "says": "q"}],
                "chosen": {"by": "it", "says": "g"},
                "rejected": {"by": "it", "says": "b"},
            },
            {"messages": tiny.chat("q", "g"), "rejected_response": "b"},
        ),
        (
            {
                "formatting": "sharegpt",
                "columns": {"messages": "messages", "kto_tag": "good"},
                "tags": {"role_tag": "role", "content_tag": "content", "user_tag": "user"},
            },
            {"messages": tiny.chat("q", "a"), "good": False},
            {"messages": tiny.chat("q", "a"), "label": False},
        ),
    ],
)
def test_llama_factorys_dataset_info(entry, record, expected):
    write("data/rows.json", [record])
    Path("data/dataset_info.json").write_text(
        json.dumps({"mine": {"file_name": "rows.json", "num_samples": 2, **entry}})
    )
    assert records("mine --dataset_dir data") == [expected] * 2
    with pytest.raises(UserError, match="Did you mean mine"):
        records("mien --dataset_dir data")


def test_a_folder_saved_by_datasets_serves_as_a_cached_data_set():
    datasets.Dataset.from_list([{"messages": tiny.chat("q", "a"), "lengths": [5]}]).save_to_disk("saved")
    assert records(f"{write('a.jsonl', NUMBERED[:1])} --cached_dataset saved")[1]["messages"] == tiny.chat("q", "a")


def test_workers_keep_the_order_and_the_account():
    write("a.jsonl", [{"query": str(number), "response": None if number % 99 == 0 else "r"} for number in range(3000)])
    one, three = splits("a.jsonl"), splits("a.jsonl --dataset_num_proc 3")
    assert numbers(three.train) == numbers(one.train) == [number for number in range(3000) if number % 99]
    assert [skip["line"] for skip in three.skipped.records()] == list(range(1, 3001, 99))


def test_the_cache_is_reused_until_the_file_or_a_flag_changes(monkeypatch):
    write("a.jsonl", [*NUMBERED, {}])
    convert, calls = reading._convert, []
    monkeypatch.setattr(reading, "_convert", lambda *arguments: calls.append(1) or convert(*arguments))

    def was_read(flags="--load_from_cache_file"):
        calls.clear()
        assert len(splits(f"a.jsonl {flags}").skipped) == 1
        return bool(calls)

    assert [was_read(""), was_read(), was_read(), was_read(""), was_read("--load_from_cache_file --system s")] == [
        True,
        True,
        False,
        True,
        True,
    ]
    write("a.jsonl", [{}, *NUMBERED])
    assert was_read()

"""Data set plugins that work on a whole table, as ms-swift lets them."""

import textwrap
from pathlib import Path

import pytest

from swiftrl.errors import UserError
from tests.data.reading import rows, write

ROWS = [{"question": f"q{number}", "response": "a", "checked": number % 2 == 0} for number in range(4)]
FILTER = "dataset.filter(lambda row: row['checked'] and row['query'])"
PLUGINS = {
    "prepare_dataset": f"""
        class Own(ResponsePreprocessor):
            def prepare_dataset(self, dataset):
                return {FILTER}
        meta = dict(preprocess_func=Own())""",
    "__call__": """
        class Own(ResponsePreprocessor):
            def __call__(self, dataset, **kwargs):
                return super().__call__(dataset, **kwargs).filter(lambda row: row["checked"] and row["messages"])
        meta = dict(preprocess_func=Own())""",
    "function": "meta = dict(preprocess_func=lambda dataset, **kwargs: dataset.select([0, 2]))",
    "load_function": """
        def load(syntax, meta, **kwargs):
            import datasets, json
            firsts = [open(f"{syntax.dataset}/{number}.jsonl").readline() for number in "01"]
            return datasets.Dataset.from_list(list(map(json.loads, firsts)))
        meta = dict(load_function=load)""",
}


def queries(source, flags=""):
    if not Path("rows").exists():
        write("rows/0.jsonl", ROWS[:2])
        write("rows/1.jsonl", ROWS[2:])
    Path("plugin.py").write_text(
        "from swift.dataset import DatasetMeta, ResponsePreprocessor, register_dataset\n"
        f"{textwrap.dedent(source)}\nregister_dataset(DatasetMeta(dataset_name='own', dataset_path='rows', **meta))"
    )
    return [row.messages[0]["content"] for row in rows(f"own --external_plugins plugin.py {flags}")]


@pytest.mark.parametrize("hook", PLUGINS)
def test_a_hook_gets_the_whole_table(hook):
    assert queries(PLUGINS[hook]) == ["q0", "q2"]


def test_dataset_sample_draws_rows():
    assert len(set(queries("meta = dict(preprocess_func=ResponsePreprocessor(dataset_sample=3))"))) == 3


def test_a_hook_that_fails_is_named():
    with pytest.raises(UserError, match=r"(?s)KeyError.*plugin.py:5"):
        queries(PLUGINS["prepare_dataset"].replace("checked", "absent"))


def test_rows_follow_whatever_a_plugin_reads():
    source = "meta = dict(preprocess_func=lambda row, **kwargs: row | {'question': open('prompt.txt').read()})"
    for prompt in ("old", "new"):
        Path("prompt.txt").write_text(prompt)
        assert set(queries(source, "--load_from_cache_file true")) == {prompt}

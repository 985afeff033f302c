"""One row of the table is all that the flags and the data need to know of a method."""

import json
import subprocess
import sys
from pathlib import Path

from tests import tiny
from tests.running import environment

# The choices of --rlhf_type are fixed at import, so the row is written into the table's source in a new process.
WITH_NEW_ROW = """
import importlib.util, json, sys

found = importlib.util.find_spec("swiftrl.options.method_table")
row = '"slic": MethodSpec("slic:Slic", "pairs", ("slic",), flags=("beta",), beta=0.3),'
source = found.loader.get_source(found.name).replace("METHOD_TABLE = {", "METHOD_TABLE = {" + row)
sys.modules[found.name] = table = importlib.util.module_from_spec(found)
exec(source, vars(table))

from swiftrl.data.splits import read_splits
from swiftrl.options.parser import parse

options = parse("rlhf --rlhf_type slic --model m --dataset rows.jsonl --rpo_alpha 1".split())
splits = read_splits(options)
rejected = [row.rejected[-1]["content"] for selection in splits.train for row in selection.rows()]
print(json.dumps([options.beta, options.loss_type, options.has_reference, rejected, len(splits.skipped)]))
assert "torch" not in sys.modules
"""


def test_one_row_adds_a_pair_method():
    unpaired = {"messages": tiny.chat("why", "because")}
    tiny.write_jsonl(Path("rows.jsonl"), [*[unpaired | {"rejected_response": "no"}] * 30, unpaired])
    done = subprocess.run([sys.executable, "-c", WITH_NEW_ROW], env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [0.3, ["slic"], False, ["no"] * 30, 1]
    assert "--rpo_alpha: no effect in SLIC." in done.stderr

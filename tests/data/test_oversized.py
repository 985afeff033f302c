"""Huge inputs, in a process that may take 1 GiB more than its imports."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny
from tests.running import environment

PROGRAM = """
import json, resource, sys
import psutil
import swiftrl.commands.encoding, swiftrl.commands.summary, swiftrl.data.tokenised
from swiftrl.cli import main
limit = psutil.Process().memory_info().data + 2**30
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
for line in sys.argv[1:]:
    print("exit", main(["data", "--samples", "1", *line.split()]), flush=True)
"""
SMALL = {"query": "q", "response": "a"}


@pytest.mark.slow
def test_each_is_skipped_refused_or_read(model_folder):
    tiny.write_jsonl(Path("row.jsonl"), [SMALL, {"query": "q", "response": "cat dog " * (30 * 2**17)}])
    tiny.write_jsonl(Path("list.jsonl"), [{"prompt": "q", "chosen": "[" + "1," * 1_500_000 + "x", "rejected": "b"}])
    Path("line.csv.gz").write_bytes(gzip.compress(b"query,response\n") + gzip.compress(b"a" * 2**25) * 96)
    long_row = json.dumps({"query": "q", "response": "a" * 2**23}).encode() + b"\n"
    Path("rows.jsonl.gz").write_bytes(gzip.compress(long_row) * 100)
    model = f"--model {model_folder()}"
    cases = {
        f"row.jsonl {model}": "1 kept for training, 1 skipped",
        f"row.jsonl {model} --truncation_strategy right": "2 kept for training, 1 truncated",
        "list.jsonl --rlhf_type dpo": "1 kept for training",
        "line.csv.gz": "line.csv.gz:2: the row is over 64 MiB",
        "rows.jsonl.gz": "100 kept for training",
    }
    command = [sys.executable, "-c", PROGRAM, *(f"--dataset {line}" for line in cases)]
    done = subprocess.run(command, env=environment(), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
    for expected, printed in zip(cases.values(), done.stdout.split("\nexit ")[:-1], strict=True):
        assert expected in printed

"""Writing records in each kind of file, and reading them back as a run would."""

import csv
import gzip
import io
import json
import shlex
from pathlib import Path

import pyarrow.parquet

from swiftrl.data.splits import read_splits
from swiftrl.options.parser import parse
from swiftrl.rewards.plugins import load_plugins

KINDS = ["jsonl", "json", "csv", "tsv", "parquet", "jsonl.gz", "csv.gz"]


def as_text(kind, records, delimiter=None):
    if kind == "jsonl":
        return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    if kind == "json":
        return json.dumps(records, indent=1, ensure_ascii=False)
    stream = io.StringIO()
    names = list(dict.fromkeys(name for record in records for name in record))
    writer = csv.DictWriter(stream, names, delimiter=delimiter or {"csv": ",", "tsv": "\t"}[kind], lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: v if isinstance(v, str) else json.dumps(v) for name, v in r.items()} for r in records)
    return stream.getvalue()


def write(name, records):
    path, kind = Path(name), name.partition(".")[2]
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "parquet":
        names = dict.fromkeys(name for record in records for name in record)
        pyarrow.parquet.write_table(pyarrow.table({name: [r.get(name) for r in records] for name in names}), path)
    else:
        data = as_text(kind.removesuffix(".gz"), records).encode()
        path.write_bytes(gzip.compress(data) if kind.endswith(".gz") else data)
    return name


def splits(line):
    options = parse(["data", "--dataset_shuffle", "false", "--dataset", *shlex.split(line)])
    load_plugins(options.external_plugins)
    return read_splits(options)


def rows(line):
    return [row for selection in splits(line).train for row in selection.rows()]


def records(line):
    return [row.as_record() for row in rows(f"{line} --strict true")]

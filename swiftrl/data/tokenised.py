"""The data sets that trainers get: examples in Arrow files, or a stream of them, packed if asked for."""

import hashlib
import json
import pickle
import random
import zlib
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice, pairwise
from typing import Any, BinaryIO

import datasets
import numpy
import pyarrow
import pyarrow.compute

from swiftrl.console import notice
from swiftrl.data.bins import FILL
from swiftrl.data.cache import Stored, stored
from swiftrl.data.encode import Encoder, Example
from swiftrl.data.media import downloads
from swiftrl.data.media.sources import URL, versions, with_found_paths
from swiftrl.data.mixing import interleaved
from swiftrl.data.rows import MEDIA, BadRow, Row
from swiftrl.data.skipped import Skip, Skipped
from swiftrl.data.splits import Selection, Splits, labels_of
from swiftrl.data.task_rows import POSITIVES
from swiftrl.data.work import CHUNK, in_chunks, length_of
from swiftrl.errors import UserError
from swiftrl.options.method_table import METHOD_TABLE
from swiftrl.options.options import Options

IDS = pyarrow.list_(pyarrow.int32())
MEDIA_CHUNK = 16  # rows, which may hold what was downloaded for them
PACKING_WINDOW = 1000  # examples of a stream that are packed together
# What is recorded of each example. `row` is the index of its row, in sorted order. A row may give none, or several.
FACTS = [(name, "int64") for name in ("row", "tokens", "checksum", "target", "content", "truncated", "thinks")]


def _schema(method: str, with_media: bool) -> pyarrow.Schema:
    spec = METHOD_TABLE[method]
    if spec.rows == "prompts":
        own = {"prompt": IDS, "row": pyarrow.large_binary()}
        own |= dict.fromkeys(["prefix", "empty_thinking"], pyarrow.string())
    elif spec.rows == "texts":
        own = dict.fromkeys(["input_ids", "lengths", "second_segments"], IDS)
        own |= {"positives": pyarrow.int32(), "target": pyarrow.list_(pyarrow.float32())}
    elif spec.rows == "pairs":
        own = dict.fromkeys(["input_ids", "labels", "rejected_ids", "rejected_labels"], IDS)
    else:
        own = {"input_ids": IDS, "labels": IDS, "weights": pyarrow.list_(pyarrow.float32())}
    if spec.rows == "labelled":
        own["label"] = pyarrow.bool_()
    if spec.rows == "pairs" and spec.has_score_head:
        own["margin"] = pyarrow.float32()
    own |= dict.fromkeys(["place", "channel"], pyarrow.string())
    if with_media and spec.rows == "texts":
        own["text_media"] = pyarrow.list_(pyarrow.large_binary())
    elif with_media:
        names = ["media", "rejected_media"] if spec.rows == "pairs" else ["media"]
        own |= dict.fromkeys(names, pyarrow.large_binary())
    return pyarrow.schema(own)


@dataclass(frozen=True)
class Summary:
    """What is known of a file of examples without reading it."""

    facts: numpy.ndarray  # the FACTS of each example
    skips: list[Skip]
    problems: list[tuple[str, str]]  # each problem, and the location of a row that has it


@dataclass(frozen=True)
class Tokenised:
    dataset: datasets.Dataset
    sizes: numpy.ndarray  # each example's number of tokens
    truncated: int  # the number of truncated rows
    fingerprint: str  # of the examples in their order, whatever their files' paths
    target_fingerprint: str  # of their labels, loss weights and media
    contents: numpy.ndarray  # a hash of each example's row, by which two sets are compared
    thinks: bool  # whether any row was rendered with thinking on
    set_sizes: dict[str, int]  # the examples of each data set, by its label; unless they are mixed, in their order

    def token_ids(self) -> set[int]:
        names = {"prompt", "input_ids", "rejected_ids"}.intersection(self.dataset.column_names)
        tokens = (pyarrow.compute.list_flatten(self.dataset.data.column(name)) for name in names)
        return {token for column in tokens for token in column.unique().to_pylist()}

    def count_in(self, other: "Tokenised") -> int:
        """Count the examples whose row is also in the other set."""
        return int(numpy.isin(self.contents, other.contents).sum())


def tokenise(
    selections: list[Selection], encoder: Encoder, options: Options, skipped: Skipped, shuffle: bool, mix: bool = False
) -> Tokenised:
    """`mix` applies --interleave_prob."""
    tables: list[datasets.Dataset] = []
    orders, chosen, truncated = [], [], 0
    for selection in selections:
        file = _stored(selection, encoder, options)
        facts, skips, indices = file.summary.facts, file.summary.skips, numpy.array(selection.indices)
        _notice_problems(file.summary.problems)
        if encoder.multimodal and options.world_size > 1 and options.command != "data":
            indices, skips = _agreed(indices, facts["row"], skips)
        skipped.add(skips)
        starts, ends = (numpy.searchsorted(facts["row"], indices, side) for side in ("left", "right"))
        counts = ends - starts
        order = numpy.repeat(ends - counts.cumsum(), counts) + numpy.arange(counts.sum())
        orders.append(order + sum(len(table) for table in tables))
        if len(order):
            tables.append(datasets.Dataset.from_file(str(file.path)))
            chosen.append(facts[order])
            truncated += int(facts["truncated"].sum())
    skipped.check()
    if not tables:
        names = ", ".join(selection.file.source.name for selection in selections)
        raise UserError(f"no row of {names} is left:\n{skipped.reasons()}\n{_advice(encoder, options)}")
    order, sizes = numpy.concatenate(orders), dict(zip(labels_of(selections), map(len, orders), strict=True))
    mixed = numpy.arange(len(order))
    if mix and options.interleave_prob and not options.streaming:
        mixed, sizes = _drawn(sizes, options)
    if shuffle:
        mixed = mixed[numpy.random.default_rng(options.data_seed).permutation(len(mixed))]
    dataset = datasets.concatenate_datasets(tables).select(order[mixed], keep_in_memory=True)
    facts = numpy.concatenate(chosen)[mixed]
    digest, targets = (hashlib.sha256(facts[name].tobytes()).hexdigest()[:12] for name in ("checksum", "target"))
    fingerprint = f"{len(mixed)} rows, {digest}"
    thinks = bool(facts["thinks"].any())
    return Tokenised(dataset, facts["tokens"], truncated, fingerprint, targets, facts["content"], thinks, sizes)


def _drawn(sizes: dict[str, int], options: Options) -> tuple[numpy.ndarray, dict[str, int]]:
    """The indices that --interleave_prob draws from sets that lie end to end, and how many come from each."""
    edges = pairwise(accumulate(sizes.values(), initial=0))
    sets, indices = zip(*interleaved([partial(range, *edge) for edge in edges], options), strict=True)
    counts = dict(zip(sizes, numpy.bincount(sets, minlength=len(sizes)).tolist(), strict=True))
    shares = ", ".join(f"{count:,} from the {sizes[label]:,} of {label}" for label, count in counts.items())
    notice(f"--interleave_prob with {options.stopping_strategy} draws these rows: {shares}.")
    return numpy.array(indices), counts


def _advice(encoder: Encoder, options: Options) -> str:
    """Name only the flags that can still help with rows that are too long."""
    fixes = [] if encoder.is_at_context else ["raise --max_length"]
    if encoder.truncation == "delete":
        fixes.append(
            f"cut them with --truncation_strategy {'left' if options.row_kind == 'prompts' else 'proportional'}"
        )
    elif encoder.truncation in ("left", "right") and options.row_kind != "prompts":
        fixes.append("keep some of both prompt and response with --truncation_strategy proportional")
    if encoder.multimodal:
        fixes.append("give images fewer tokens with --max_pixels")
    limit = f" The model's context leaves room for {encoder.max_length:,} tokens." if encoder.is_at_context else ""
    return f"Fix the rows; for long ones, {', or '.join(fixes or ['shorten them'])}.{limit}"


def _notice_problems(problems: list[tuple[str, str]]) -> None:
    for problem, count in Counter(problem for problem, _ in problems).items():
        first = next(location for other, location in problems if other == problem)
        more = f" and {count - 1:,} more rows" if count > 1 else ""
        notice(f"in {first}{more}, {problem}.")


def _agreed(indices: numpy.ndarray, rows: numpy.ndarray, skips: list[Skip]) -> tuple[numpy.ndarray, list[Skip]]:
    """Drop the rows that any rank lost. A download can fail on one rank alone, and all must have the same rows."""
    from accelerate.utils import gather_object

    lost = gather_object(numpy.setdiff1d(indices, rows).tolist())
    return indices[~numpy.isin(indices, lost)], gather_object(skips)


def _stored(selection: Selection, encoder: Encoder, options: Options) -> Stored[Summary]:
    schema = _schema(options.data_method, bool(encoder.multimodal))
    size = MEDIA_CHUNK if selection.file.stats.first_with(*MEDIA) else CHUNK
    total = min(len(selection.indices), selection.file.stats.kept)

    def job(chunk: list[tuple[int, Row]]) -> tuple[pyarrow.RecordBatch, Summary]:
        skips: list[Skip] = []
        made = [(index, row, example) for index, row in chunk for example in _examples(row, encoder, options, skips)]
        facts = numpy.array([_facts(*each) for each in made], dtype=FACTS)
        problems = list(dict.fromkeys((problem, e["place"]) for *_, e in made for problem in e["problems"]))
        batch = pyarrow.RecordBatch.from_pylist([example for *_, example in made], schema)
        return batch, Summary(facts, skips, problems)

    def write(stream: BinaryIO) -> Summary:
        facts, skips, problems = [numpy.empty(0, dtype=FACTS)], [], []
        rows, workers = selection.distinct_rows(), options.dataset_num_proc
        with pyarrow.ipc.new_stream(stream, schema) as writer, downloads.keeping():
            for batch, summary in in_chunks(job, rows, _characters, workers, "Tokenising", total, size):
                writer.write_batch(batch)
                facts.append(summary.facts)
                skips += summary.skips
                problems += summary.problems
        return Summary(numpy.concatenate(facts), skips, problems)

    def cacheable(summary: Summary) -> bool:
        """A result with a failed download is not cached, since the server may answer next time."""
        return not any(URL.match(skip.path or "") for skip in summary.skips)

    key = _cache_key(selection, encoder) if options.load_from_cache_file else None
    return stored(key, write, options.load_from_cache_file, cacheable)


def _characters(numbered: tuple[int, Row]) -> int:
    row = numbered[1]
    return length_of((row.messages, row.rejected, row.columns, row.fields))


def _facts(index: int, row: Row, example: Example) -> tuple[int, ...]:
    checksums = _checksum(row, example), _target_checksum(example), _content_hash(row)
    return index, example["tokens"], *checksums, example["truncated"], example.get("thinks", False)


def _checksum(row: Row, example: Example) -> int:
    """Checksum an example's tokens, and the columns that a reward or a loss may read."""
    left_out = MEDIA if "prompt" in example else (*MEDIA, *row.consumed)
    columns = {name: value for name, value in row.columns.items() if name not in left_out}
    ids = array("i", [*(example.get("prompt") or example["input_ids"]), *example.get("rejected_ids", ())])
    return zlib.crc32(ids, zlib.crc32(json.dumps(columns, default=lambda _: None, skipkeys=True).encode()))


def _target_checksum(example: Example) -> int:
    """Checksum what else decides the example's loss: its labels, weights, margin and media."""
    stored_media = filter(None, [*map(example.get, ("media", "rejected_media")), *example.get("text_media", ())])
    sources = [source for media in stored_media for spec in pickle.loads(media)[-1] for source in spec.sources]
    rest = [example.get(name) for name in ("label", "margin", "weights")], [source.checksum() for source in sources]
    if "lengths" in example:
        rest[0].extend(example[name] for name in ("lengths", "positives", "target"))
    labels = array("i", [*example.get("labels", ()), *example.get("rejected_labels", ())])
    return zlib.crc32(labels, zlib.crc32(repr(rest).encode()))


def _content_hash(row: Row) -> int:
    media = list(map(with_found_paths(row).fields.get, (*MEDIA, POSITIVES)))
    return int.from_bytes(hashlib.blake2b(repr((row.messages, row.rejected, media)).encode(), digest_size=7).digest())


def _cache_key(selection: Selection, encoder: Encoder) -> object:
    tokenizer, template = encoder.tokenizer, encoder.template
    definition = [tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, tokenizer.chat_template]
    content = hashlib.sha256(json.dumps(definition).encode() + numpy.unique(selection.indices).tobytes()).hexdigest()
    settings = {
        name: value for name, value in vars(encoder).items() if name not in ("tokenizer", "template", "_renderer")
    }
    if encoder.multimodal:
        files = hashlib.sha256()
        for _, row in selection.distinct_rows():
            files.update(repr(versions(list(map(with_found_paths(row).fields.get, MEDIA)))).encode())
        settings["multimodal"] = encoder.multimodal.fingerprint, files.hexdigest()
    return selection.file.digest, content, settings, template and template.fingerprint


def _examples(row: Row, encoder: Encoder, options: Options, skips: list[Skip]) -> list[Example]:
    labels = {"place": f"{row.file}:{row.line}", "channel": row.channel}
    try:
        return [e | labels for e in encoder.encode(row, options.data_method)]
    except BadRow as problem:
        skips.append(Skip.of(row.file, row.line, problem))
        return []


def packed(tokenised: Tokenised, capacity: int, options: Options) -> datasets.Dataset:
    """Pack the examples into bins of `capacity` tokens. Each item of the result is `{"pack": examples}`."""
    bins = FILL[options.packing_strategy](tokenised.sizes.tolist(), capacity)
    if options.packing_strategy == "binpack":  # which leaves the bins sorted by length
        random.Random(options.data_seed).shuffle(bins)

    def look_up(batch: dict[str, list[list[int]]]) -> dict[str, Any]:
        return {"pack": [[tokenised.dataset[member] for member in members] for members in batch["members"]]}

    return datasets.Dataset.from_dict({"members": bins}).with_transform(look_up)


class _Stream:
    """The generator of a stream. `datasets` pickles and copies it, but it must add to the run's own `Skipped`."""

    def __init__(self, splits: Splits, encoder: Encoder, options: Options, capacity: int | None) -> None:
        self.splits, self.encoder, self.options, self.capacity = splits, encoder, options, capacity
        self._told: set[str] = set()

    def __reduce__(self) -> tuple[object, ...]:
        return str, ("swiftrl stream",)

    def __deepcopy__(self, memo: object) -> "_Stream":
        return self

    def __call__(self) -> Iterable[Example]:
        examples = self._examples()
        if not self.capacity:
            yield from examples
            return
        for window in iter(lambda: list(islice(examples, PACKING_WINDOW)), []):
            for members in FILL[self.options.packing_strategy](
                [example["tokens"] for example in window], self.capacity
            ):
                yield {"pack": [window[member] for member in members]}

    def _examples(self) -> Iterator[Example]:
        for row in self.splits.stream(self.options):
            skips: list[Skip] = []
            for example in _examples(row, self.encoder, self.options, skips):
                for problem in example.pop("problems") - self._told:
                    self._told.add(problem)
                    notice(f"in {example['place']}, {problem}.")
                yield example
            self.splits.skipped.add(skips)


def streamed(splits: Splits, encoder: Encoder, options: Options, capacity: int | None) -> datasets.IterableDataset:
    stream = datasets.IterableDataset.from_generator(_Stream(splits, encoder, options, capacity))
    if not options.dataset_shuffle:
        return stream
    return stream.shuffle(seed=options.data_seed, buffer_size=options.shuffle_buffer_size)

"""The data sets that trainers get: examples in Arrow files, or a stream of them, packed if asked for."""

import hashlib
import json
import random
import zlib
from array import array
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, BinaryIO

import datasets
import numpy
import pyarrow
import pyarrow.compute

from swiftrl.console import notice, printable
from swiftrl.data.encode import Encoder, Example
from swiftrl.data.media.sources import URL, versions, with_found_paths
from swiftrl.data.rows import MEDIA, PAIR_METHODS, SAMPLING_METHODS, BadRow, Row
from swiftrl.data.skipped import Skip, Skipped
from swiftrl.data.splits import Selection, Splits
from swiftrl.data.work import CHUNK, in_chunks, stored
from swiftrl.errors import require
from swiftrl.options.options import Options

IDS = pyarrow.list_(pyarrow.int32())
MEDIA_CHUNK = 16  # rows, which may hold what was downloaded for them
PACKING_WINDOW = 1000  # examples of a stream that are packed together


def _schema(method: str, with_media: bool) -> Any:
    if method in SAMPLING_METHODS:
        own = {"prompt": IDS, "row": pyarrow.large_binary()}
        own |= dict.fromkeys(["prefix", "empty_thinking"], pyarrow.string())
    elif method in PAIR_METHODS:
        own = dict.fromkeys(["input_ids", "labels", "rejected_ids", "rejected_labels"], IDS)
    else:
        own = {"input_ids": IDS, "labels": IDS, "weights": pyarrow.list_(pyarrow.float32())}
    own |= {"kto": {"label": pyarrow.bool_()}, "rm": {"margin": pyarrow.float32()}}.get(method, {})
    media = ["media", *["rejected_media"] * (method in PAIR_METHODS)] * with_media
    return pyarrow.schema(own | {"place": pyarrow.string()} | dict.fromkeys(media, pyarrow.large_binary()))


@dataclass(frozen=True)
class Tokenised:
    dataset: Any
    sizes: Any  # each example's tokens
    truncated: int  # rows
    fingerprint: str  # of the examples in their order, wherever their files lie
    contents: Any  # a hash of each example's row, by which two sets are compared
    thinks: bool  # whether any row was rendered with thinking on

    def token_ids(self) -> set[int]:
        """Those that occur in it."""
        names = {"prompt", "input_ids", "rejected_ids"}.intersection(self.dataset.column_names)
        tokens = (pyarrow.compute.list_flatten(self.dataset.data.column(name)) for name in names)
        return {token for column in tokens for token in column.unique().to_pylist()}

    def count_in(self, other: "Tokenised") -> int:
        """How many of these examples' rows the other set has too."""
        return int(numpy.isin(self.contents, other.contents).sum())


def tokenise(
    selections: list[Selection], encoder: Encoder, options: Options, skipped: Skipped, shuffle: bool
) -> Tokenised:
    tables: list[Any] = []
    orders, sizes, digests, hashes, truncated, thinks = [], [], [], [], 0, False
    for selection in selections:
        path, (rows, tokens, checksums, contents, cut, thinking, skips, problems) = _stored(selection, encoder, options)
        for problem, places in problems.items():
            notice(printable(f"in {places[0]}{f' and {len(places) - 1:,} more rows' * bool(places[1:])}, {problem}."))
        indices = numpy.array(selection.indices)
        if encoder.scenes and options.world_size > 1 and options.command != "data":
            indices, skips = _agreed(indices, rows, skips)
        skipped.add(skips)
        # `rows` is sorted, and says which row each example came from. A row may have none, or several.
        starts, ends = (numpy.searchsorted(rows, indices, side) for side in ("left", "right"))
        counts = ends - starts
        order = numpy.repeat(ends - counts.cumsum(), counts) + numpy.arange(counts.sum())
        if len(order):
            orders.append(order + sum(len(table) for table in tables))
            tables.append(datasets.Dataset.from_file(str(path)))
            sizes.append(tokens[order])
            digests.append(checksums[order])
            hashes.append(contents[order])
            truncated, thinks = truncated + cut, thinks or thinking
    skipped.check()
    require(
        tables,
        f"no row of {', '.join(selection.file.source.name for selection in selections)} is left:\n{skipped.reasons()}\n"
        "Mend the rows; for long ones, raise --max_length or set --truncation_strategy."
        + " Pictures take fewer tokens with --max_pixels."
        * bool(encoder.scenes),
    )
    order = numpy.concatenate(orders)
    mixed = numpy.random.default_rng(options.data_seed).permutation(len(order)) if shuffle else slice(None)
    dataset = datasets.concatenate_datasets(tables).select(order[mixed], keep_in_memory=True)
    digest = hashlib.sha256(numpy.concatenate(digests)[mixed].tobytes()).hexdigest()[:12]
    fingerprint = f"{len(order)} rows, {digest}"
    all_sizes, contents = numpy.concatenate(sizes)[mixed], numpy.concatenate(hashes)
    return Tokenised(dataset, all_sizes, truncated, fingerprint, contents, thinks)


def _agreed(indices: Any, rows: Any, skips: list[Skip]) -> tuple[Any, list[Skip]]:
    """A download can fail on one rank alone, and all ranks must have the same rows."""
    from accelerate.utils import gather_object

    lost = gather_object(numpy.setdiff1d(indices, rows).tolist())
    return indices[~numpy.isin(indices, lost)], gather_object(skips)


def _stored(selection: Selection, encoder: Encoder, options: Options) -> tuple[Any, Any]:
    schema = _schema(options.row_kind, bool(encoder.scenes))
    size = MEDIA_CHUNK if selection.file.tally.first_with(*MEDIA) else CHUNK

    def job(chunk: list[tuple[int, Row]]) -> tuple[Any, list[Any], list[Skip], list[tuple[str, str]]]:
        skips: list[Skip] = []
        made = [(index, row, example) for index, row in chunk for example in _examples(row, encoder, options, skips)]
        facts = [
            (index, e["tokens"], _checksum(row, e), _content_hash(row), e["truncated"], e.get("thinks", False))
            for index, row, e in made
        ]
        problems = [(problem, e["place"]) for *_, e in made for problem in e["problems"]]
        return pyarrow.RecordBatch.from_pylist([example for *_, example in made], schema), facts, skips, problems

    def write(stream: BinaryIO) -> tuple[Any, ...]:
        problems: dict[str, list[str]] = {}  # the rows that have each
        facts, skips, total = (
            [numpy.empty((0, 6), dtype=int)],
            [],
            min(len(selection.indices), selection.file.tally.kept),
        )
        with pyarrow.ipc.new_stream(stream, schema) as writer:
            for batch, more, bad, found in in_chunks(
                job, selection.distinct_rows(), options.dataset_num_proc, "Tokenising", total, size
            ):
                writer.write_batch(batch)
                facts.append(numpy.array(more, dtype=int).reshape(-1, 6))
                skips += bad
                for problem, place in dict.fromkeys(found):
                    problems.setdefault(problem, []).append(place)
        rows, tokens, checksums, contents, cut, thinking = numpy.concatenate(facts).T
        return rows, tokens, checksums, contents, int(cut.sum()), bool(thinking.any()), skips, problems

    key = _cache_key(selection, encoder) if options.load_from_cache_file else None
    # A server that failed may answer next time.
    return stored(key, write, options.load_from_cache_file, lambda r: not any(URL.match(s.path or "") for s in r[-2]))


def _checksum(row: Row, example: Example) -> int:
    """Of its tokens, and of the columns that a reward or a loss may read."""
    columns = {name: value for name, value in row.columns.items() if name not in MEDIA}
    ids = array("i", [*(example.get("prompt") or example["input_ids"]), *example.get("rejected_ids", ())])
    return zlib.crc32(ids, zlib.crc32(json.dumps(columns, default=lambda _: None, skipkeys=True).encode()))


def _content_hash(row: Row) -> int:
    media = list(map(with_found_paths(row).fields.get, MEDIA))
    return int.from_bytes(hashlib.blake2b(repr((row.messages, row.rejected, media)).encode(), digest_size=7).digest())


def _cache_key(selection: Selection, encoder: Encoder) -> object:
    tokenizer, template = encoder.tokenizer, encoder.template
    vocabulary = json.dumps(
        [tokenizer.backend_tokenizer.to_str(), tokenizer.special_tokens_map, tokenizer.chat_template]
    )
    content = hashlib.sha256(vocabulary.encode() + numpy.unique(selection.indices).tobytes()).hexdigest()
    settings = {name: value for name, value in vars(encoder).items() if name not in ("tokenizer", "template")}
    if encoder.scenes:
        files = hashlib.sha256()
        for _, row in selection.distinct_rows():
            files.update(repr(versions(list(map(with_found_paths(row).fields.get, MEDIA)))).encode())
        settings["scenes"] = encoder.scenes.fingerprint, files.hexdigest()
    return selection.file.path.name, content, settings, template and template.stop_ids


def _examples(row: Row, encoder: Encoder, options: Options, skips: list[Skip]) -> list[Example]:
    try:
        return [e | {"place": f"{row.file}:{row.line}"} for e in encoder.encode(row, options.row_kind)]
    except BadRow as problem:
        skips.append(Skip.of(row.file, row.line, problem))
        return []


def packed(tokenised: Tokenised, capacity: int, seed: int) -> Any:
    """Each item is `{"pack": examples}`."""
    bins = fill_bins(tokenised.sizes.tolist(), capacity)
    random.Random(seed).shuffle(bins)

    def look_up(batch: dict[str, list[list[int]]]) -> dict[str, Any]:
        return {"pack": [[tokenised.dataset[member] for member in members] for members in batch["members"]]}

    return datasets.Dataset.from_dict({"members": bins}).with_transform(look_up)


def fill_bins(sizes: list[int], capacity: int) -> list[list[int]]:
    """Best fit, largest first. What is larger than a bin gets one to itself."""
    bins: list[list[int]] = []
    rooms: list[int] = []  # sorted, each once
    with_room: dict[int, list[list[int]]] = {}
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        place = bisect_left(rooms, sizes[index])
        if place == len(rooms):
            bins.append([])
            room, members = capacity, bins[-1]
        else:
            room = rooms[place]
            members = with_room[room].pop()
            if not with_room[room]:
                del rooms[place], with_room[room]
        members.append(index)
        if (room := room - sizes[index]) not in with_room:
            insort(rooms, room)
        with_room.setdefault(room, []).append(members)
    return bins


class _Stream:
    """`datasets` pickles and copies its generator. This one must keep adding to the run's own account of skips."""

    def __init__(self, splits: Splits, encoder: Encoder, options: Options, capacity: int | None) -> None:
        self.splits, self.encoder, self.options, self.capacity = splits, encoder, options, capacity
        self._told: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ("swiftrl stream",)

    def __deepcopy__(self, memo: object) -> "_Stream":
        return self

    def __call__(self) -> Iterable[Example]:
        examples = self._examples()
        if not self.capacity:
            yield from examples
            return
        for window in iter(lambda: list(islice(examples, PACKING_WINDOW)), []):
            for members in fill_bins([example["tokens"] for example in window], self.capacity):
                yield {"pack": [window[member] for member in members]}

    def _examples(self) -> Iterator[Example]:
        for row in self.splits.stream(self.options):
            skips: list[Skip] = []
            for example in _examples(row, self.encoder, self.options, skips):
                for problem in example.pop("problems") - self._told:
                    self._told.add(problem)
                    notice(printable(f"in {example['place']}, {problem}."))
                yield example
            self.splits.skipped.add(skips)


def streamed(splits: Splits, encoder: Encoder, options: Options, capacity: int | None) -> Any:
    stream = datasets.IterableDataset.from_generator(_Stream(splits, encoder, options, capacity))
    if not options.dataset_shuffle:
        return stream
    return stream.shuffle(seed=options.data_seed, buffer_size=options.shuffle_buffer_size)

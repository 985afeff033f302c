"""From `[hf::|ms::]NAME[:subset/subset][#N]` to the files or hub tables that it stands for."""

import glob
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace

from swiftrl.data import catalog, hub
from swiftrl.data.catalog import DatasetMeta, Preprocess, SubsetDataset
from swiftrl.data.columns import KNOWN
from swiftrl.data.llama_factory_info import llama_factory_entry
from swiftrl.data.readers.files import KINDS, kind_of, read_file, rereadable
from swiftrl.data.readers.folders import chosen_files, possible_data_files
from swiftrl.data.readers.text import Entry
from swiftrl.errors import UserError, did_you_mean, plugin_code, require
from swiftrl.options.options import Options

SPEC = re.compile(r"(?:(hf|ms)::)?(.+?)(?::([^:#]+))?(?:#(\d+))?", re.DOTALL)


@dataclass(frozen=True)
class Part:
    """One file, or one split of a hub data set."""

    label: str
    entries: Callable[[], Iterator[Entry]]
    preprocess: Preprocess | None
    version: object  # changes when the content does
    file: Path | None = None


@dataclass(frozen=True)
class Source:
    spec: str
    name: str
    parts: list[Part]
    count: int | None
    left_out: list[str] | None = None  # for a folder or a pattern, the data files that are not read
    is_from_plugin: bool = False

    @cached_property
    def label(self) -> str:
        """Its name in metrics: the last part of its path without extensions, and any subset."""
        subset = re.sub(r"#\d+$", "", self.spec.partition(self.name)[2])
        name = re.sub(rf"({'|'.join(map(re.escape, KINDS))})(\.\w+)?$", "", Path(self.name).name, flags=re.IGNORECASE)
        return metric_safe(name + subset) or "data"


def metric_safe(text: str) -> str:
    """Keep only the characters that every tracker takes in a metric's name."""
    return re.sub(r"[^\w.-]+", "_", text).strip("_.")[-80:]


def distinct_labels(sources: list[Source]) -> list[str]:
    """Where labels are equal, they get their folder's name, and then a number."""
    labels = [source.label for source in sources]
    longer = [
        metric_safe(f"{Path(source.name).parent.name}_{label}") if labels.count(label) > 1 else label
        for source, label in zip(sources, labels, strict=True)
    ]
    return [f"{label}_{number}" if longer.count(label) > 1 else label for number, label in enumerate(longer, 1)]


def find_source(spec: str, options: Options, for_training: bool = True) -> Source:
    parsed = SPEC.fullmatch(spec)
    if os.path.exists(spec) or not parsed:
        site, name, subsets, count = None, spec, None, None
    else:
        site, name, subsets, count = parsed.groups()
        if subsets and os.path.exists(f"{name}:{subsets}"):
            name, subsets = f"{name}:{subsets}", None
    require(name and (count is None or int(count)), f"the data set {spec!r} has no name, or asks for no rows. Fix it.")
    meta, exact = _look_up(name, options)
    path = Path(meta.dataset_path or name if exact else name).expanduser()
    matches = [] if site else _matches(path)
    local = bool(exact and meta.dataset_path) or (site is None and (path.exists() or bool(matches)))
    size = int(count) if count else meta.rows
    is_from_plugin = any(meta is known for known in catalog.registered)
    if meta.load_function:
        loaded = partial(_loaded, meta, name, subsets.split("/") if subsets else [], options)
        return Source(spec, name, [Part(name, loaded, None, None)], size, is_from_plugin=True)
    if (local and not (path.exists() or matches)) or (not local and not exact and not _is_hub_id(name)):
        siblings = [str(other) for other in path.parent.glob("*")] if os.path.isdir(path.parent) else []
        raise UserError(f"{path} does not exist.{did_you_mean(str(path), siblings) or ' Check the path.'}")

    parts = []
    for subset in _subsets(name, meta, subsets.split("/") if subsets else []):
        preprocess = subset.preprocess_func or meta.preprocess_func
        chosen = None if subset.subset == "default" else subset.subset
        if local:
            require(path.is_dir() or not chosen, f"{path} is one file, and has no subset {chosen}. Leave that out.")
            files = matches or [path]
            if path.is_dir():
                files = chosen_files(path, chosen, subset.split or meta.split, for_training)
            parts += [_file_part(file, preprocess, options) for file in files]
            continue
        use_hf = options.use_hf if site is None else site == "hf"
        if exact and bool(meta.hf_dataset_id) != bool(meta.ms_dataset_id) and options.dataset_dir:
            use_hf = bool(meta.hf_dataset_id)  # LLaMA-Factory goes to the hub that has it
        repository = (meta.hf_dataset_id if use_hf else meta.ms_dataset_id) if exact else name
        remote = hub.HubDataset(repository or meta.ms_dataset_id or meta.hf_dataset_id or name, use_hf, meta)
        for config in remote.subsets() if chosen == "all" else [chosen]:
            for split in subset.split or meta.split:
                parts += _hub_parts(remote, config, split, preprocess, options)
    if not (local and (matches or path.is_dir())):
        return Source(spec, name, parts, size, None, is_from_plugin)
    read = {part.file for part in parts}
    left_out = [] if matches else [str(file) for file in possible_data_files(path) if file.resolve() not in read]
    return Source(spec, name, parts, size, left_out, is_from_plugin)


def _hub_parts(
    remote: hub.HubDataset, config: str | None, split: str, preprocess: Preprocess | None, options: Options
) -> list[Part]:
    if files := remote.files(config, split):
        return [_file_part(file, preprocess, options) for file in files]
    table = remote.open(config, split, options.streaming)
    label = "/".join(filter(None, [remote.repository, config, split]))
    return [Part(label, partial(hub.entries, table), preprocess, hub.version(table))]


def _matches(pattern: Path) -> list[Path]:
    """Return the files that match a glob pattern which no shell has expanded."""
    names = [] if pattern.exists() else glob.glob(str(pattern), recursive=True)
    return [Path(name) for name in sorted(names) if os.path.isfile(name)]


def _loaded(meta: DatasetMeta, name: str, subsets: list[str], options: Options) -> Iterator[Entry]:
    """Yield the rows of a plugin's `load_function`, which is called as ms-swift calls it."""
    assert meta.load_function
    kind = "path" if meta.dataset_path else "repo"
    syntax = SimpleNamespace(dataset=meta.dataset_path or name, subsets=subsets, dataset_sample=None, dataset_type=kind)
    settings = {"num_proc": options.dataset_num_proc, "strict": bool(options.strict), "use_hf": options.use_hf}
    with plugin_code(f"the load_function of {name}"):
        yield from hub.entries(meta.load_function(syntax, meta, streaming=options.streaming, **settings))


def is_local(spec: str, options: Options) -> bool:
    """Whether the data set can be read without a download."""
    parsed = SPEC.fullmatch(spec)
    if os.path.exists(spec) or not parsed:
        return os.path.exists(spec)
    meta, exact = _look_up(parsed[2], options)
    path = Path(meta.dataset_path or parsed[2] if exact else parsed[2]).expanduser()
    return not parsed[1] and (path.exists() or bool(_matches(path)))


def _look_up(name: str, options: Options) -> tuple[DatasetMeta, bool]:
    """Return a name's catalog entry, and whether the name matched exactly, not just by its last part."""
    if options.dataset_dir and "/" not in name and kind_of(Path(name)) not in KINDS:
        return llama_factory_entry(options.dataset_dir, name), True
    custom = [meta for file in options.custom_dataset_info for meta in catalog.custom_entries(file)]
    known = [*catalog.registered, *custom, *catalog.FREQUENT]
    for meta in known:
        if name in meta.names or (meta.dataset_path and Path(meta.dataset_path).resolve() == Path(name).resolve()):
            return meta, True
    # A clone, or a mirror, keeps the last part of its name.
    for meta in known:
        if Path(name).name in [Path(hub_id).name for hub_id in (meta.ms_dataset_id, meta.hf_dataset_id) if hub_id]:
            return meta, False
    return DatasetMeta(subsets=[]), False


def _is_hub_id(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and kind_of(Path(name)) not in KINDS


def _subsets(name: str, meta: DatasetMeta, asked: list[str]) -> list[SubsetDataset]:
    subsets = [SubsetDataset(subset=subset) if isinstance(subset, str) else subset for subset in meta.subsets]
    known = {subset.name or subset.subset: subset for subset in subsets}
    if asked == ["all"] and known:
        return [subset for subset in subsets if not subset.is_weak_subset]
    if not asked and len(known) > 1 and "default" not in known:
        raise UserError(f"{name} has the subsets {', '.join(known)}. Choose, as in {name}:{next(iter(known))}.")
    asked = asked or [next(iter(known)) if len(known) == 1 else "default"]
    return [known.get(subset) or SubsetDataset(subset=subset) for subset in asked]


def _file_part(file: Path, preprocess: Preprocess | None, options: Options) -> Part:
    known = KNOWN | {name.strip().lower() for name in [*options.columns, *getattr(preprocess, "columns", ())]}
    if options.world_size > 1 and not file.is_file():
        raise UserError(f"{file} is a pipe, which only one process can read. Give a file.")
    content = rereadable(file)
    status = content.stat()
    version = (str(content.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    entries = partial(read_file, content, options.dataset_encoding, known)
    return Part(str(file), entries, preprocess, version, file.resolve())

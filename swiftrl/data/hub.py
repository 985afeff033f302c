"""Data sets on Hugging Face and ModelScope, through the `datasets` library."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from swiftrl.data.catalog import DatasetMeta
from swiftrl.data.readers.folders import card_configs, card_patterns, matching
from swiftrl.data.readers.tables import numbered
from swiftrl.data.readers.text import Entry
from swiftrl.errors import UserError, first_line
from swiftrl.options.preflight import require_package

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

MODELSCOPE_INFO = "dataset_infos.json"  # `datasets` has a file of this name too, and fails on ModelScope's


@dataclass(frozen=True)
class HubDataset:
    repository: str
    use_hf: bool
    meta: DatasetMeta

    def subsets(self) -> list[str]:
        import datasets

        with self._opening():
            if not self.use_hf and (configs := card_configs(self._snapshot(["README.md"]))):
                return list(configs)
            return list(datasets.get_dataset_config_names(**self._location()))

    def open(self, subset: str | None, split: str, streaming: bool) -> "Dataset | IterableDataset":
        import datasets

        with self._opening():
            location = self._location() | {"data_dir": self.meta.folder}
            table = datasets.load_dataset(**location, name=subset, split=split, streaming=streaming)
        # Media stay as bytes or paths: decoding them here would be slow, and would import torch.
        for name, feature in (table.features or {}).items():
            if isinstance(feature, datasets.Image | datasets.Video | datasets.Audio):
                table = table.cast_column(name, type(feature)(decode=False))
            elif isinstance(inner := getattr(feature, "feature", None), datasets.Image | datasets.Video):
                table = table.cast_column(name, datasets.List(type(inner)(decode=False)))
        return table

    def files(self, subset: str | None, split: str) -> list[Path]:
        """Download a split's files from ModelScope, if the data set card names them. No others are downloaded."""
        if self.use_hf:
            return []
        with self._opening():
            patterns = card_patterns(self._snapshot(["README.md"]), subset, [split])
            return matching(self._snapshot(patterns), patterns) if patterns else []

    def _location(self) -> dict[str, Any]:
        if self.use_hf:
            return {"path": self.repository, "revision": self.meta.hf_revision}
        return {"path": str(self._snapshot(None))}

    def _snapshot(self, patterns: list[str] | None) -> Path:
        require_package("modelscope", f"{self.repository} on ModelScope")
        from modelscope import dataset_snapshot_download

        wanted = {"revision": self.meta.ms_revision, "allow_patterns": patterns, "ignore_patterns": [MODELSCOPE_INFO]}
        folder = Path(dataset_snapshot_download(self.repository, **wanted))
        with suppress(FileNotFoundError):  # an earlier download may have fetched this file
            (folder / MODELSCOPE_INFO).replace(folder / f".{MODELSCOPE_INFO}")
        return folder

    @contextmanager
    def _opening(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # the hubs' clients raise many kinds
            detail = " ".join(first_line(error).split() + str(error).splitlines()[1:2])
            other = "If it is a ModelScope id, add --use_hf false." if self.use_hf else "Or try --use_hf true."
            raise UserError(
                f"{self.repository} is no local path, and {'Hugging Face' if self.use_hf else 'ModelScope'} did not "
                f"give it. Check the name and any :subset. {other}\n  {detail[:500]}"
            ) from None


def entries(table: "Dataset | IterableDataset") -> Iterator[Entry]:
    features = getattr(table, "features", None) or {}
    return numbered(table, {column: kind.names for column, kind in features.items() if hasattr(kind, "names")})


def version(table: "Dataset | IterableDataset") -> object:
    """Return a cache key for the table's content. A streamed table has no files, so its key is always new."""
    return getattr(table, "cache_files", None) or uuid.uuid4().hex

"""Data sets on Hugging Face and ModelScope, through the `datasets` library."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from swiftrl.data.catalog import DatasetMeta
from swiftrl.data.readers.tables import numbered
from swiftrl.data.readers.text import Entry
from swiftrl.errors import UserError, first_line
from swiftrl.options.readiness import require_package


@dataclass(frozen=True)
class Place:
    repository: str
    use_hf: bool
    meta: DatasetMeta

    def subsets(self) -> list[str]:
        import datasets

        with self._opening():
            return list(datasets.get_dataset_config_names(**self._location()))

    def open(self, subset: str | None, split: str, streaming: bool) -> Any:
        import datasets

        with self._opening():
            table = datasets.load_dataset(
                **self._location(), name=subset, split=split, streaming=streaming, data_dir=self.meta.folder
            )
        # Media stay as bytes or paths: decoding them here would be slow, and would import torch.
        for name, feature in (table.features or {}).items():
            if isinstance(feature, datasets.Image | datasets.Video | datasets.Audio):
                table = table.cast_column(name, type(feature)(decode=False))
            elif isinstance(inner := getattr(feature, "feature", None), datasets.Image | datasets.Video):
                table = table.cast_column(name, datasets.List(type(inner)(decode=False)))
        return table

    def _location(self) -> dict[str, Any]:
        if self.use_hf:
            return {"path": self.repository, "revision": self.meta.hf_revision}
        require_package("modelscope", f"{self.repository} on ModelScope")
        from modelscope import dataset_snapshot_download

        return {"path": dataset_snapshot_download(self.repository, revision=self.meta.ms_revision)}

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


def entries(table: Any) -> Iterator[Entry]:
    return numbered(iter(table))


def version(table: Any) -> object:
    """A streamed table has no files, so it never counts as seen before."""
    return getattr(table, "cache_files", None) or uuid.uuid4().hex

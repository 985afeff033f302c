"""Checking that these adapters belong on this model, in this order. An adapter is identified by its weights' digest."""

from pathlib import Path

from swiftrl.checkpoints import MANIFEST, read_record
from swiftrl.console import notice
from swiftrl.data.cache import file_digest
from swiftrl.errors import require
from swiftrl.options.options import Options
from swiftrl.options.stored import adapter_config, recorded_base, require_complete


def check_lineage(options: Options) -> list[str]:
    """Return the digests of all the adapters that the result will contain. Raise if one would be applied twice."""
    require_complete(options.model)
    recorded = read_record(Path(options.model, "args.json")).get("merged_adapters")
    held = dict.fromkeys(map(str, recorded if isinstance(recorded, list) else ()), f"--model {options.model}")
    for folder in options.adapters:
        adapter_config(folder)
        require_complete(folder)
        earlier = read_record(Path(folder, MANIFEST)).get("adapters")
        own = list(filter(None, map(_digest, [*(earlier if isinstance(earlier, list) else ()), folder])))
        for digest in own:
            require(
                digest not in held,
                f"--adapters {folder} holds work that {held.get(digest)} holds too, and it would count twice. "
                "Give only the adapter that was trained last, without --model.",
            )
        held |= dict.fromkeys(own, folder)
    base = recorded_base(options.adapters[0]) if options.adapters else None
    if base and Path(base).name != Path(options.model).name:
        notice(f"{options.adapters[0]} was trained on {base}, and is put on {options.model}. Check that they match.")
    return list(held)


def _digest(folder: object) -> str | None:
    files = sorted(Path(str(folder)).glob("adapter_model.*"))
    return file_digest(files[0])[:16] if files else None

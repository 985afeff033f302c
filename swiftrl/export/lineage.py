"""Whether these adapters belong on this model, in this order. An adapter is known by its weights' digest."""

import hashlib
from pathlib import Path

from swiftrl.console import notice
from swiftrl.errors import require
from swiftrl.options.options import Options
from swiftrl.options.stored import adapter_config, recorded_base, require_whole
from swiftrl.runs.checkpoints import MANIFEST, read_record


def check_lineage(options: Options) -> list[str]:
    """Returns the digests of all the adapters whose work the result will hold."""
    require_whole(options.model)
    recorded = read_record(Path(options.model, "args.json")).get("merged_adapters")
    held = dict.fromkeys(map(str, recorded if isinstance(recorded, list) else ()), f"--model {options.model}")
    for folder in options.adapters:
        adapter_config(folder)
        require_whole(folder)
        earlier = read_record(Path(folder, MANIFEST)).get("adapters")
        own = list(filter(None, map(_digest, [*(earlier if isinstance(earlier, list) else ()), folder])))
        for digest in own:
            require(
                digest not in held,
                f"--adapters {folder} holds work that {held.get(digest)} holds too, and it would count twice. "
                "Give only the adapter that was trained last, without --model.",
            )
        held |= dict.fromkeys(own, folder)
    if (
        options.adapters
        and (base := recorded_base(options.adapters[0]))
        and Path(base).name != Path(options.model).name
    ):
        notice(f"{options.adapters[0]} was trained on {base}, and is put on {options.model}. Check that both are one.")
    return list(held)


def _digest(folder: object) -> str | None:
    for file in sorted(Path(str(folder)).glob("adapter_model.*")):
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()[:16]
    return None

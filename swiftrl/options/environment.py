"""The environment variables that ms-swift's scripts set."""

import math
import os
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from swiftrl.errors import UserError, require

RELAUNCHED = "SWIFTRL_RELAUNCHED"  # for the ranks that swiftrl itself starts: a folder that they share
CHOSEN = "SWIFTRL_CHOSEN"  # for those ranks too: the flags that --auto_parallel chose
STARTED = "SWIFTRL_STARTED"  # and when the command started
API_KEY = "VLLM_API_KEY"  # of `swiftrl rollout`, for the server and its trainer
MEDIA = """
    MAX_PIXELS MIN_PIXELS IMAGE_MAX_TOKEN_NUM IMAGE_MIN_TOKEN_NUM VIDEO_MAX_PIXELS VIDEO_MIN_PIXELS VIDEO_TOTAL_PIXELS
    VIDEO_MAX_TOKEN_NUM VIDEO_MIN_TOKEN_NUM FPS FPS_MAX_FRAMES FPS_MIN_FRAMES FRAME_FACTOR MAX_RATIO ROOT_IMAGE_DIR
    QWENVL_BBOX_FORMAT SWIFT_TIMEOUT
"""
QWEN_ONLY = """
    MIN_PIXELS IMAGE_MAX_TOKEN_NUM IMAGE_MIN_TOKEN_NUM VIDEO_MIN_PIXELS VIDEO_MAX_TOKEN_NUM VIDEO_MIN_TOKEN_NUM
    MAX_RATIO QWENVL_BBOX_FORMAT
"""
# Through these, a config file that someone shared could make the next process run other code.
LOADS_CODE = re.compile(r"(LD_|DYLD_)\w+|PYTHON(PATH|HOME|STARTUP|USERBASE|WARNINGS|BREAKPOINT)|PATH|BASH_ENV")


def count(name: str) -> int:
    if name == "NPROC_PER_NODE" and os.environ.get(name) in ("auto", "gpu"):  # torchrun's words for one a GPU
        import torch

        os.environ[name] = str(torch.cuda.device_count() or 1)
    text = os.environ.get(name) or "1"
    if not text.isdecimal() or int(text) < 1:
        raise UserError(f"{name}={text} is not a count. Set it to a whole number from 1 up.")
    return int(text)


def is_launched() -> bool:
    """Whether torchrun or accelerate started this process. Clusters set RANK and WORLD_SIZE for whole nodes too."""
    return "LOCAL_RANK" in os.environ


def check_slurm() -> None:
    """Each of srun's tasks would be a run of its own. A batch script is one task, whatever SLURM_NTASKS says."""
    if is_launched() or "SLURM_PROCID" not in os.environ:
        return
    tasks = count("SLURM_STEP_NUM_TASKS" if os.environ["SLURM_PROCID"] == "0" else "SLURM_NTASKS")
    require(
        tasks <= count("NNODES"),
        f"srun started {tasks} tasks, and each would train alone. Start one task a node, and set NPROC_PER_NODE, "
        "NNODES and NODE_RANK, as examples/scale/slurm.sh does. For separate runs, unset SLURM_PROCID.",
    )


def start_time() -> str:
    return os.environ.get(STARTED) or datetime.now().isoformat(timespec="seconds")


def world_size() -> int:
    return count("WORLD_SIZE") if is_launched() else count("NPROC_PER_NODE") * count("NNODES")


def ranks_a_node() -> int:
    return count("LOCAL_WORLD_SIZE" if is_launched() else "NPROC_PER_NODE")


def media_settings() -> dict[str, str]:
    return {name: os.environ[name] for name in MEDIA.split() if name in os.environ}


def portable_media_settings() -> dict[str, str]:
    """Those that name no folder of this machine."""
    return {name: value for name, value in media_settings().items() if name != "ROOT_IMAGE_DIR"}


def media_numbers() -> dict[str, float]:
    """The media variables that hold numbers, checked."""
    settings, numbers = {name: text for name, text in media_settings().items() if text}, {}
    settings.pop("ROOT_IMAGE_DIR", None)
    if re.fullmatch(r"0+\.?0*|-\d+", settings.get("SWIFT_TIMEOUT", "")):  # no limit, as in ms-swift
        settings["SWIFT_TIMEOUT"] = str(24 * 3600)
    style = settings.pop("QWENVL_BBOX_FORMAT", "new")
    require(style in ("legacy", "new"), f"QWENVL_BBOX_FORMAT={style} is unknown. Set it to legacy or new.")
    for name, text in settings.items():
        try:
            numbers[name] = float(text)
        except ValueError:
            numbers[name] = math.nan
        require(0 < numbers[name] < math.inf, f"{name}={text} is not a number above 0. Mend it, or unset it.")
    require(numbers.get("MAX_RATIO", 1) <= 200, "MAX_RATIO is above 200, the most that Qwen-VL takes. Lower it.")
    return numbers


def export(variables: Mapping[str, Any], origin: str, overwrite: bool) -> None:
    for name, value in variables.items():
        if not re.fullmatch(r"\w+", str(name)) or LOADS_CODE.fullmatch(str(name)) or "\0" in str(value):
            raise UserError(f"{origin} may not set {name}. Set it in the shell.")
        if overwrite or str(name) not in os.environ:
            os.environ[str(name)] = str(value)


def cores() -> int:
    """Those that this process may use, which a container's quota limits too."""
    from joblib import cpu_count

    return int(cpu_count())

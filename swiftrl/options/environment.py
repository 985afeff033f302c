"""The environment variables that ms-swift's scripts set."""

import math
import os
import re
from collections.abc import Mapping
from datetime import datetime

from swiftrl.errors import UserError, require

RELAUNCHED = "SWIFTRL_RELAUNCHED"  # set for the ranks that swiftrl launches: a folder that they share
CHOSEN = "SWIFTRL_CHOSEN"  # set for those ranks: the flags that --auto_parallel chose
STARTED = "SWIFTRL_STARTED"  # set for those ranks: when the command started
SERVER_EPISODES = "SWIFTRL_SERVER_EPISODES"  # set for a rollout server: the scheduler flags to tell its trainer
API_KEY = "VLLM_API_KEY"  # read by `swiftrl rollout` and by the trainer that calls it
MEDIA = """
    MAX_PIXELS MIN_PIXELS IMAGE_MAX_TOKEN_NUM IMAGE_MIN_TOKEN_NUM VIDEO_MAX_PIXELS VIDEO_MIN_PIXELS VIDEO_TOTAL_PIXELS
    VIDEO_MAX_TOKEN_NUM VIDEO_MIN_TOKEN_NUM FPS FPS_MAX_FRAMES FPS_MIN_FRAMES FRAME_FACTOR MAX_RATIO ROOT_IMAGE_DIR
    QWENVL_BBOX_FORMAT SWIFT_TIMEOUT
"""
QWEN_ONLY = """
    MIN_PIXELS IMAGE_MAX_TOKEN_NUM IMAGE_MIN_TOKEN_NUM VIDEO_MIN_PIXELS VIDEO_MAX_TOKEN_NUM VIDEO_MIN_TOKEN_NUM
    MAX_RATIO QWENVL_BBOX_FORMAT
"""
# A shared config file could use these variables to make a child process run arbitrary code.
LOADS_CODE = re.compile(r"(LD_|DYLD_)\w+|PYTHON(PATH|HOME|STARTUP|USERBASE|WARNINGS|BREAKPOINT)|PATH|BASH_ENV")


def count(name: str) -> int:
    if name == "NPROC_PER_NODE" and os.environ.get(name) in ("auto", "gpu"):  # torchrun's values for "one per GPU"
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
    """Refuse srun tasks that would each train alone. A batch script is one task, whatever SLURM_NTASKS says."""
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
    """The media variables without ROOT_IMAGE_DIR, which names a local folder."""
    return {name: value for name, value in media_settings().items() if name != "ROOT_IMAGE_DIR"}


def media_numbers() -> dict[str, float]:
    """Parse and check the media variables that hold numbers."""
    settings = {name: text for name, text in portable_media_settings().items() if text}
    if re.fullmatch(r"0+\.?0*|-\d+", settings.get("SWIFT_TIMEOUT", "")):  # no limit, as in ms-swift
        settings["SWIFT_TIMEOUT"] = str(24 * 3600)
    style = settings.pop("QWENVL_BBOX_FORMAT", "new")
    require(style in ("legacy", "new"), f"QWENVL_BBOX_FORMAT={style} is unknown. Set it to legacy or new.")
    numbers = {}
    for name, text in settings.items():
        try:
            numbers[name] = float(text)
        except ValueError:
            numbers[name] = math.nan
        require(0 < numbers[name] < math.inf, f"{name}={text} is not a number above 0. Fix it, or unset it.")
    require(numbers.get("MAX_RATIO", 1) <= 200, "MAX_RATIO is above 200, the most that Qwen-VL takes. Lower it.")
    return numbers


def export(variables: Mapping[str, object], origin: str, overwrite: bool) -> None:
    for name, value in variables.items():
        if not re.fullmatch(r"\w+", str(name)) or LOADS_CODE.fullmatch(str(name)) or "\0" in str(value):
            raise UserError(f"{origin} may not set {name}. Set it in the shell.")
        if overwrite or str(name) not in os.environ:
            os.environ[str(name)] = str(value)


def cores() -> int:
    """The number of CPU cores that this process may use, within its container's quota."""
    from joblib import cpu_count

    return int(cpu_count())

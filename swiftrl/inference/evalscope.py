"""EvalScope's command line. It runs as a program of its own, since it needs an older `datasets` than swiftrl does."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from swiftrl.child import ends_with_parent
from swiftrl.console import notice, quoted
from swiftrl.errors import UserError, require
from swiftrl.options.config_file import as_text
from swiftrl.options.options import Options
from swiftrl.redact import redacted

LOG = "evalscope.log"
COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
NOT_PASSED_ON = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "PYTHONPATH")  # it is no rank, and has its own packages
PATIENCE = 24 * 3600  # seconds for a request, which waits for all the others in its batch


def evalscope_program() -> str:
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if not (program := shutil.which("evalscope", path=folders)):
        raise UserError("benchmarks need EvalScope, in an environment of its own. Run `pipx install evalscope`.")
    return program


@contextmanager
def running(options: Options, model: str, url: str, key: str, folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    """Start EvalScope on an OpenAI API. Its log, its completions and its reports go into `folder`."""
    decoding = {"max_tokens": options.max_completion_length, "temperature": options.temperature, "timeout": PATIENCE}
    decoding |= {"top_p": options.top_p} if "top_p" in options.given else {}
    settings = {
        "model": model, "api_url": url, "eval_type": "openai_api", "datasets": options.eval_dataset,
        "dataset_args": options.eval_dataset_args, "generation_config": decoding | options.eval_generation_config,
        "limit": options.eval_limit, "eval_batch_size": options.eval_num_proc, "seed": options.seed,
    }  # fmt: skip
    words = ["--api-key", ""]  # it then reads the key from its environment, which `ps` does not show
    for name, value in (settings | options.extra_eval_args | {"work_dir": folder, "no_timestamp": True}).items():
        if value is not None and value is not False:
            values = [] if value is True else value if isinstance(value, list) else [value]
            words += [f"--{name.replace('_', '-')}", *map(as_text, values)]
    no_proxy = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]))
    variables = os.environ | {"EVALSCOPE_API_KEY": key or "EMPTY", "no_proxy": no_proxy, "NO_PROXY": no_proxy}
    variables = {name: value for name, value in variables.items() if name not in NOT_PASSED_ON}
    folder.mkdir(parents=True, exist_ok=True)
    with (
        (folder / LOG).open("wb") as log,
        subprocess.Popen(
            [evalscope_program(), "eval", *words], env=variables, stdin=subprocess.DEVNULL, stdout=log, stderr=log,
            start_new_session=True, preexec_fn=ends_with_parent(),
        ) as process,
    ):  # fmt: skip
        try:
            yield process
        finally:
            process.kill()


def read_scores(folder: Path, exit_code: int) -> dict[str, float]:
    """Each benchmark's main score, by its name."""
    lines = COLOUR.sub("", (folder / LOG).read_text(errors="replace")).strip().splitlines() or [f"exit {exit_code}"]
    if exit_code:
        cause = next((line for line in reversed(lines) if "error" in line.lower()), lines[-1])
        missing = re.search(r"No module named '(\w+)", cause)
        fix = f"Check --eval_dataset, or run `pipx inject evalscope {missing[1]}`. " if missing else ""
        raise UserError(f"EvalScope failed: {redacted(cause.strip())[:400]}\n{fix}Its log is {folder / LOG}.")
    if errors := [line.partition(" - ERROR: ")[2] for line in lines if " - ERROR: " in line]:
        notice(f"EvalScope went on after {len(errors):,} errors, which may lower its scores: {quoted(errors[0])}.")
    reports = [json.loads(file.read_bytes()) for file in sorted(folder.glob("reports/*/*.json"))]
    scores = {report["dataset_name"]: score for report in reports if (score := _main_score(report)) is not None}
    require(scores, f"EvalScope gave no score. Check --eval_dataset_args; its log is {folder / LOG}.")
    return scores


def _main_score(report: dict) -> float | None:
    main = report.get("primary_metric_identity")
    return next((each["score"] for each in report.get("metrics", ()) if main in (None, each.get("identity"))), None)

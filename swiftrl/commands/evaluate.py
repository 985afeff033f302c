"""`swiftrl eval`: EvalScope's benchmarks, on one of our engines or on a server."""

import json
from contextlib import closing
from datetime import datetime
from functools import partial
from pathlib import Path

import requests

from swiftrl import outcome
from swiftrl.commands.infer import on_all_ranks
from swiftrl.commands.servers import api_key
from swiftrl.console import is_first_rank, say
from swiftrl.errors import UserError, first_line, require
from swiftrl.imports import import_and_freeze_gc
from swiftrl.inference import evalscope
from swiftrl.inference.results import claim
from swiftrl.options import environment
from swiftrl.options.options import Options
from swiftrl.redact import redacted
from swiftrl.runs.folder import RunFolder


def evaluate(options: Options) -> int:
    evalscope.evalscope_program()
    started = datetime.fromisoformat(environment.start_time())
    folder = Path(options.eval_output_dir, f"{started:%Y%m%d-%H%M%S}").expanduser().absolute()
    if not options.eval_url and (code := on_all_ranks(options)) is not None:
        return code
    if is_first_rank():
        try:
            folder = claim(folder, partial(Path.mkdir, parents=True))
        except OSError as error:
            raise UserError(f"{folder} cannot be made: {error.strerror}. Give another --eval_output_dir.") from None
    if options.eval_url:
        scores = _on_server(options, options.eval_url.partition("/chat/completions")[0].rstrip("/"), folder)
    else:
        import_and_freeze_gc("swiftrl.commands.inference")
        from swiftrl.commands.inference import Engines, benchmark

        with closing(Engines()) as engines:
            scores = benchmark(options, engines, folder)
    width = max(map(len, scores))
    say("\n".join(["", *(f"  {name:<{width}}  {score:.4f}" for name, score in scores.items())]))
    RunFolder(folder).replace("scores.json", [json.dumps(scores, indent=2)])
    say(f"EvalScope's completions and reports: {folder}")
    outcome.tell(folder=folder, metrics=scores)
    return 0


def _on_server(options: Options, url: str, folder: Path) -> dict[str, float]:
    key = api_key(options)
    try:
        response = requests.get(f"{url}/models", headers={"authorization": f"Bearer {key}"} if key else {}, timeout=30)
        require(
            response.status_code != 401, f"--eval_url {redacted(url)} wants another key. Set {environment.API_KEY}."
        )
        names = [] if options.model else [model["id"] for model in response.json()["data"]]
    except (requests.RequestException, LookupError, TypeError) as error:
        raise UserError(
            f"--eval_url {redacted(url)} does not answer as an OpenAI API ({first_line(error)[:120]}). "
            "Start the server, and give its address with /v1."
        ) from None
    require(options.model or len(names) == 1, f"the server has these models: {', '.join(names)}. Name one as --model.")
    model = options.model or names[0]
    say(f"Model    {model}, at {redacted(url)}\nLog      {folder / evalscope.LOG}")
    with evalscope.running(options, model, url, key, folder) as process:
        return evalscope.read_scores(folder, process.wait())

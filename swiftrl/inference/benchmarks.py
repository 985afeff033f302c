"""Benchmarks on one of our engines. The first rank runs EvalScope, and all ranks answer its questions."""

from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from tqdm import tqdm

from swiftrl.errors import UserError
from swiftrl.inference import evalscope
from swiftrl.inference.endpoint import Body, Endpoint, Responder


def run_benchmarks(responder: Responder, model: str, folder: Path) -> dict[str, float]:
    """Every rank must call it. All get the scores, or the same UserError."""
    options, mesh = responder.generator.options, responder.mesh
    message: Any = None  # from the first rank: a batch of requests, and at the end the scores or an error
    if mesh.rank:
        while isinstance(message := mesh.gather(None)[0], list):
            responder.replies(message)
    else:
        with ExitStack() as stack:
            endpoint = stack.enter_context(closing(Endpoint()))
            process = stack.enter_context(evalscope.running(options, model, endpoint.url, endpoint.key, folder))
            bar = stack.enter_context(tqdm(unit="question", leave=False, disable=None))
            while process.poll() is None:
                batch = endpoint.take(options.eval_num_proc)
                bodies: list[Body] = mesh.gather([body for body, _ in batch])[0]
                for (_, waiting), reply in zip(batch, responder.replies(bodies), strict=True):
                    waiting.set_result(reply)
                bar.update(len(batch))
        try:
            message = evalscope.read_scores(folder, process.returncode)
        except UserError as error:
            message = error
        mesh.gather(message)
    if isinstance(message, UserError):
        raise message
    return dict(message)

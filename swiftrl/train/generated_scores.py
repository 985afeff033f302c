"""What an evaluation learns by letting the model write: scores on the held-out prompts, and on benchmarks."""

from dataclasses import dataclass, replace
from typing import Any

from swiftrl.data.encode import Encoder, Example
from swiftrl.data.loaded import LoadRows, without_media
from swiftrl.errors import UserError
from swiftrl.inference.batch import BatchInference
from swiftrl.inference.benchmarks import run_benchmarks
from swiftrl.inference.endpoint import Responder
from swiftrl.inference.generate import Generator
from swiftrl.inference.records import write_predictions
from swiftrl.inference.results import Metrics, Record
from swiftrl.inference.scores import scores_by_set
from swiftrl.model.oom import is_oom, release_memory
from swiftrl.options.options import Options
from swiftrl.rollout.collector import Rewards
from swiftrl.runs.context import StopTraining
from swiftrl.runs.folder import RunFolder
from swiftrl.train.engines import build_engine
from swiftrl.train.method import Method


@dataclass(frozen=True)
class HeldOutPrompts:
    rows: list[Example]
    labels: list[str]  # of each one's data set
    rewards: Rewards


class GeneratedScores:
    def __init__(self, method: Method[Any], encoder: Encoder, prompts: HeldOutPrompts | None) -> None:
        """Every rank must build it, once the method is set up. It samples on the method's engine, if that has one."""
        runner = method.runner
        self.context, self.encoder, self.prompts = runner.context, encoder, prompts
        self.folder = RunFolder(method.resources.folder)
        engine = method.engine or build_engine(runner, method.resources)
        self.generator = Generator(_for_generation(runner.options), runner.source, engine)
        self.load: LoadRows = (
            runner.vision.loader.without_spares(marks_unreadable=False) if runner.vision else without_media
        )
        for plugin in prompts.rewards.sharded_plugins if prompts else ():
            plugin.shard(runner.backend)

    def measure(self) -> dict[str, float]:
        """Every rank must call it. If a reward or a benchmark fails, all raise StopTraining."""
        try:
            with self.context.autocast():
                scores = self._predict(self.prompts) if self.prompts else {}
                return scores | (self._benchmark() if self.context.options.eval_use_evalscope else {})
        except (RuntimeError, MemoryError) as error:
            if not is_oom(error) or self.context.mesh.size > 1:  # other ranks would not join in saving
                raise
        release_memory()
        raise StopTraining("out of memory in an evaluation's generation. Resume with a low --sampler_max_num_seqs.")

    def close(self) -> None:
        if self.prompts:
            self.prompts.rewards.scoring.close(patience=10)
            self.prompts.rewards.scoring.report_totals()

    def _predict(self, prompts: HeldOutPrompts) -> dict[str, float]:
        records: list[Record] = []
        metrics: Metrics = []
        inference = BatchInference(self.generator, prompts.rewards, self.load, self.context.mesh)
        for batch, scores in inference.batches(prompts.rows, prompts.labels):
            records += batch
            metrics += scores
        self.folder.append("predict.jsonl", (record | {"step": self.context.global_step} for record in records))
        means: dict[str, float] = {}
        for label, own in scores_by_set(metrics, prompts.labels, 1.0, ()).items():
            for name, value in own.metrics().items():
                if not name.endswith("/stderr"):  # each reward's mean has the name that it has in GRPO
                    means[f"{label and label + '_'}{name}{'/mean' * name.startswith('rewards/')}"] = value
        if self.context.options.do_predict:
            write_predictions(self.folder.path, prompts.rows, records, means, self.generator.source.tokenizer)
        return means

    def _benchmark(self) -> dict[str, float]:
        step = self.context.global_step
        responder = Responder(self.generator, self.encoder, self.load, self.context.mesh)
        try:
            scores = run_benchmarks(responder, f"step-{step}", self.folder.path / "eval" / f"step-{step}")
        except UserError as error:
            raise StopTraining(str(error)) from None
        return {f"benchmark/{name}": score for name, score in scores.items()}


def _for_generation(options: Options) -> Options:
    """One completion a prompt. It is greedy, unless the run samples only for this and --temperature is given."""
    is_own = "temperature" in options.given and not options.spec.has_sampler
    return replace(options, num_generations=1, temperature=options.temperature if is_own else 0.0)

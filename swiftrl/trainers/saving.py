"""What lets a run outlive its process: whole checkpoints, stopping in good order, and resuming exactly."""

import copy
import shutil
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from safetensors import SafetensorError, safe_open
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, set_seed

from swiftrl import __version__, ranks
from swiftrl.console import is_first_rank
from swiftrl.errors import Stopped, UserError, first_line
from swiftrl.model.shards import require_finite, size
from swiftrl.options.options import Options
from swiftrl.runs import checkpoints
from swiftrl.runs.folder import RunFolder
from swiftrl.runs.model_files import replace_model
from swiftrl.runs.resume import resume_command
from swiftrl.runs.signals import StopRequest, ignore_sigterm
from swiftrl.seeds import seeded
from swiftrl.trainers import carried
from swiftrl.trainers.extras import Extras

WRITE_ERRORS = ("PytorchStreamWriter", "unexpected pos", "iostream error", "cannot be opened")  # torch.save's


class Seeds(TrainerCallback):
    """Random numbers follow from the epoch or the step, whatever was evaluated, saved or resumed before."""

    def on_epoch_begin(self, args: Any, state: Any, *others: Any, **kwargs: Any) -> None:
        set_seed(seeded((args.seed, int(state.epoch or 0))).getrandbits(32))

    def on_step_begin(self, args: Any, state: Any, *others: Any, **kwargs: Any) -> None:
        set_seed(seeded((args.seed, state.global_step, args.process_index)).getrandbits(32))


class SavingTrainer(Trainer):
    def __init__(self, options: Options, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.options, self.folder = options, RunFolder(Path(self.args.output_dir))
        self.extras: list[Extras] = []
        self.stop_request = StopRequest()
        self.last_checkpoint: Path | None = None
        self._drafting, self._whole_step, self._is_over = False, 0, False
        self.add_callback(Seeds())

    @property
    def policy(self) -> Any:
        """What to call for a pass without gradients. It holds every weight that trains."""
        return self.model

    def carried(self) -> dict[str, Any]:
        """What this rank's next step needs of earlier ones, beyond weights and optimizer."""
        return {}

    def carry_on(self, state: dict[str, Any]) -> None:
        """The other way."""

    def may_step(self) -> bool:
        """Call it before each step."""
        if self._is_over:
            self.control.should_training_stop = True
            return False
        if number := ranks.highest(self.stop_request.number):
            self.stop(128 + number, f"stopped by {signal.Signals(number).name} after step {self.state.global_step}.")
        return True

    def stop(self, code: int, cause: str) -> NoReturn:
        """Every rank must call it, before any of a step's gradients exist."""
        if self.state.global_step > self._whole_step:
            self.args.save_only_model = False
            self._save_checkpoint(self.model_wrapped, None)
        ranks.meet()
        raise Stopped(code, f"{cause}\n{self._how_to_resume()}")

    def _how_to_resume(self) -> str:
        if not self.last_checkpoint:
            return "There is no checkpoint yet."
        return f"{self.last_checkpoint} is whole. To resume:\n  {resume_command(self.options, self.last_checkpoint)}"

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """Its workers ignore SIGTERM, so that the step can finish."""
        loader = super()._get_dataloader(*args, **kwargs)
        base = getattr(loader, "base_dataloader", loader)
        base.worker_init_fn = partial(ignore_sigterm, base.worker_init_fn)
        return loader

    def _prepare_for_training(self, max_steps: int, loader: Any, checkpoint: str | None) -> Any:
        if not checkpoint:
            return super()._prepare_for_training(max_steps, loader, None)
        options, start, step = self.options, Path(checkpoint).resolve(), self.state.global_step
        self.last_checkpoint, self._whole_step = start, step
        ended = options.continued_run and checkpoints.read_record(start / checkpoints.MANIFEST).get("final")
        self._is_over = bool(ended or step >= max_steps)
        self.state.compute_steps(self.args, max_steps)  # or it would log and save as the checkpoint's run did
        for callback in self.callback_handler.callbacks:
            if isinstance(callback, EarlyStoppingCallback):
                stored = self.state.stateful_callbacks.setdefault(type(callback).__name__, callback.state())
                vars(callback).update(stored["attributes"])
        for extras in self.extras:
            extras.restore(start)
        self.carry_on(carried.load(start, options))
        if not options.resume_only_model:
            return super()._prepare_for_training(max_steps, loader, checkpoint)
        if options.deepspeed and options.tuner_type == "lora":  # whole weights came with the model
            self._load_from_checkpoint(checkpoint, getattr(self.model, "actor", self.model))
        prepared = super()._prepare_for_training(max_steps, loader, None)
        schedule: Any = getattr(self.lr_scheduler, "scheduler", self.lr_scheduler)
        with warnings.catch_warnings(action="ignore"):  # of a schedule that moves without its optimizer
            for _ in range(step * (options.lr_scheduler_type != "reduce_lr_on_plateau")):
                schedule.step()
        return prepared

    def _load_best_model(self) -> None:
        """transformers passes over the weights that a checkpoint stores under other names, as it does experts."""
        super()._load_best_model()
        if self.options.tuner_type == "full" and not self.options.deepspeed:
            best = type(self.model).from_pretrained(
                self.state.best_model_checkpoint, config=copy.deepcopy(self.model.config), dtype="auto"
            )
            self.model.load_state_dict(best.state_dict(), strict=False)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """`Seeds` takes its place."""

    def _get_output_dir(self, trial: Any) -> str:
        return str(self.folder.path / checkpoints.DRAFTS if self._drafting else self.folder.path)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step, run = self.state.global_step, self.folder.path
        final, draft = run / f"checkpoint-{step}", run / checkpoints.DRAFTS / f"checkpoint-{step}"
        if final == self.last_checkpoint and step == self._whole_step:
            return
        require_finite(self.policy, step)
        published = False
        with self._draft(draft):
            super()._save_checkpoint(model, trial)
            if not self.args.save_only_model:
                for extras in self.extras:
                    extras.save(draft, self.args.should_save)
                carried.save(draft, self.carried(), self.options)
            if self.state.best_global_step == step:
                self.state.best_model_checkpoint = str(final)
            # Nodes that each save may still share a disk, and then the first has done it all.
            for its_turn in (is_first_rank(), self.args.should_save):
                ranks.meet()
                if its_turn and draft.exists():
                    self._publish(draft, final)
                    published = True
        self.last_checkpoint, self._whole_step = final, self._whole_step if self.args.save_only_model else step
        ranks.meet()  # it is whole on every node
        if published:
            kept = {final, Path(self.state.best_model_checkpoint or final)}
            checkpoints.prune(run, self.options.save_total_limit, kept)

    def save_final_model(self) -> None:
        """Into the run folder itself, in place of any model that is there."""
        run = self.folder.path
        with self._draft(draft := run / checkpoints.DRAFTS / "model"):
            self.save_model(str(draft))
            for its_turn in (is_first_rank(), self.args.should_save):
                ranks.meet()
                if its_turn and draft.exists():
                    if (run / "README.md").exists():
                        (draft / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
                    replace_model(draft, run)
                    shutil.rmtree(draft.parent)

    @contextmanager
    def _draft(self, draft: Path) -> Iterator[None]:
        try:
            if self.args.should_save:
                shutil.rmtree(draft.parent, ignore_errors=True)  # what a run that was killed has left
            ranks.meet()
            self._drafting = True
            yield
        except (OSError, SafetensorError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not any(sign in str(error) for sign in WRITE_ERRORS):
                raise
            shutil.rmtree(draft.parent, ignore_errors=True)
            free = shutil.disk_usage(next(filter(Path.exists, draft.parents))).free / 2**30
            raise UserError(
                f"{draft.name} could not be written to {self.folder.path}, where {free:.1f} GiB are free. Make room, "
                f"or check the quota.\n  {first_line(error)}\n{self._how_to_resume()}"
            ) from None
        finally:
            self._drafting = False

    def _publish(self, draft: Path, final: Path) -> None:
        options = self.options
        _require_weights(draft, self.policy)
        self.state.save_to_json(str(draft / "trainer_state.json"))  # with the best one's lasting name
        (draft / "args.json").write_text(self.folder.args_text(options), encoding="utf-8")
        manifest = {
            "swiftrl_version": __version__,
            "step": self.state.global_step,
            "final": self.control.should_training_stop,
            **_lineage(options),
        }
        checkpoints.publish(draft, manifest)
        self.folder.link("last-checkpoint", final)


def _require_weights(draft: Path, model: Any) -> None:
    """A weight that was not gathered is saved without complaint, and with no elements."""
    shapes: dict[str, list[int]] = {}
    for file in draft.glob("*.safetensors"):
        with safe_open(file, "pt") as stored:
            shapes |= {name: stored.get_slice(name).get_shape() for name in stored.keys()}  # noqa: SIM118
    empty = [name for name, shape in shapes.items() if 0 in shape]
    if not shapes or len(empty) > sum(not size(parameter) for parameter in model.parameters()):
        raise UserError(
            f"{draft.name} is not kept: {next(iter(empty), 'the model')} was saved with no values. Earlier checkpoints "
            "are as they were. Try a preset of --deepspeed, or a lower stage."
        )


def _lineage(options: Options) -> dict[str, Any]:
    def lasting(name: str) -> str:
        return str(Path(name).expanduser().resolve()) if Path(name).expanduser().exists() else name

    adapters = []
    for folder in options.adapters:
        earlier = checkpoints.read_record(Path(folder, checkpoints.MANIFEST)).get("adapters")
        adapters += [*(earlier if isinstance(earlier, list) else ()), lasting(folder)]
    return {
        "base_model": lasting(options.model),
        "base_revision": options.model_revision,
        "base_bits": options.quant_bits,
        "tuner_type": options.tuner_type,
        "adapters": adapters,
    }

"""Writing a trainer's checkpoints and final model, so that each is either complete or absent."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from peft import PeftModel
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from swiftrl import __version__, checkpoints
from swiftrl.console import is_first_rank
from swiftrl.distributed import collectives
from swiftrl.distributed.shards import require_finite, size, whole_on_host
from swiftrl.errors import UserError, first_line
from swiftrl.options.options import Options
from swiftrl.runs.folder import RunFolder
from swiftrl.runs.model_files import replace_model
from swiftrl.runs.resume import resume_command
from swiftrl.train import method_state
from swiftrl.train.method import LossInputs, Method

WRITE_ERRORS = ("PytorchStreamWriter", "unexpected pos", "iostream error", "cannot be opened")  # torch.save's


class Checkpointer:
    """Files are written into a hidden draft folder, and moved into place once they are all there."""

    def __init__(self, folder: RunFolder, method: Method[LossInputs], writes: bool) -> None:
        self.folder = folder
        self.method = method
        self.context = method.context
        self.options = method.options
        self.writes = writes  # true on the first rank, or with --save_on_each_node on each node's first
        self.last: Path | None = None
        self.resumable_step = 0  # of the last checkpoint that has the optimizer too
        self.is_drafting = False

    def resume_from(self, checkpoint: Path) -> None:
        """Load what transformers' Trainer does not know of."""
        self.last = checkpoint
        self.resumable_step = self.context.global_step
        for aux in self.method.runner.aux_checkpoints:
            aux.load(checkpoint)
        self.method.load_state_dict(method_state.load(checkpoint, self.context.mesh.rank, self.options))

    def save(self, write_draft: Callable[[], None], with_optimizer: bool, is_final: bool) -> None:
        """Every rank must call it. `write_draft` is the Trainer's own saving."""
        state, run = self.context.trainer_state(), self.folder.path
        step = state.global_step
        final, draft = run / f"checkpoint-{step}", run / checkpoints.DRAFTS / f"checkpoint-{step}"
        if final == self.last and step == self.resumable_step:
            return
        require_finite(self.method.runner.models.trained, step)
        with self._drafting(draft):
            write_draft()
            if with_optimizer:
                for aux in self.method.runner.aux_checkpoints:
                    aux.save(draft, self.writes)
                method_state.save(draft, self.context.mesh.rank, self.method.state_dict(), self.options)
            if state.best_global_step == step:
                state.best_model_checkpoint = str(final)
            has_published = self._once_for_each_disk(draft, lambda: self._publish(draft, final, is_final))
        self.last = final
        if with_optimizer:
            self.resumable_step = step
        collectives.barrier()  # older checkpoints go only when this one is complete on every node
        if has_published:
            checkpoints.prune(run, self.options.save_total_limit, {final, Path(state.best_model_checkpoint or final)})

    def save_final_model(self, write_model: Callable[[str], None]) -> None:
        """Save the weights into the run folder itself, in place of any model that is there."""
        run = self.folder.path
        draft = run / checkpoints.DRAFTS / "model"

        def move() -> None:
            if (run / "README.md").exists():
                (draft / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
            replace_model(draft, run)
            shutil.rmtree(draft.parent)

        with self._drafting(draft):
            write_model(str(draft))
            self._once_for_each_disk(draft, move)

    def how_to_resume(self) -> str:
        if not self.last:
            return "There is no checkpoint yet."
        return f"{self.last} is whole. To resume:\n  {resume_command(self.options, self.last)}"

    def _once_for_each_disk(self, draft: Path, move: Callable[[], None]) -> bool:
        """The first rank moves its draft, then each other node that still has one. True if this rank moved one."""
        has_moved = False
        for is_my_turn in (is_first_rank(), self.writes):
            collectives.barrier()
            if is_my_turn and draft.exists():
                move()
                has_moved = True
        return has_moved

    @contextmanager
    def _drafting(self, draft: Path) -> Iterator[None]:
        try:
            if self.writes:
                shutil.rmtree(draft.parent, ignore_errors=True)  # a run that was killed may have left one
            collectives.barrier()
            self.is_drafting = True
            yield
        except (OSError, SafetensorError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not any(sign in str(error) for sign in WRITE_ERRORS):
                raise
            shutil.rmtree(draft.parent, ignore_errors=True)
            free = shutil.disk_usage(next(filter(Path.exists, draft.parents))).free / 2**30
            raise UserError(
                f"{draft.name} could not be written to {self.folder.path}, where {free:.1f} GiB are free. Make room, "
                f"or check the quota.\n  {first_line(error)}\n{self.how_to_resume()}"
            ) from None
        finally:
            self.is_drafting = False

    def _publish(self, draft: Path, final: Path, is_final: bool) -> None:
        state = self.context.trainer_state()
        _require_weights(draft, self.method.runner.models.trained)
        state.save_to_json(str(draft / "trainer_state.json"))  # again, now that it names the best one's final path
        args = self.folder.args_text(self.method.runner.current_options())
        (draft / "args.json").write_text(args, encoding="utf-8")
        manifest = {"swiftrl_version": __version__, "step": state.global_step, "final": is_final}
        checkpoints.publish(draft, manifest | _lineage(self.options))
        self.folder.link("last-checkpoint", final)


def whole_weights(model: PreTrainedModel, wanted: bool) -> dict[str, Tensor]:
    """The `state_dict` to save of a sharded model, on the host. Every rank must call it."""
    weights = model.state_dict(keep_vars=True)
    if isinstance(model, PeftModel):  # it saves the embedding too, if that has grown
        embeddings = {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
        adapters = [f".{name}." for name in model.peft_config]
        weights = {
            name: weight
            for name, weight in weights.items()
            if weight.requires_grad or weight in embeddings or any(adapter in f"{name}." for adapter in adapters)
        }
    # Under FSDP2 all weights that train are in float32. Only adapters are stored so.
    of_adapters = {name: weights.pop(name) for name in list(weights) if "lora_" in name}
    return whole_on_host(of_adapters, wanted) | whole_on_host(weights, wanted, model.dtype)


def _require_weights(draft: Path, model: nn.Module) -> None:
    """Under ZeRO-3 a weight that was not gathered is saved without any error, but with no elements."""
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


def _lineage(options: Options) -> dict[str, object]:
    """The base model and the adapters that the run started from."""

    def abspath(name: str) -> str:
        return str(Path(name).expanduser().resolve()) if Path(name).expanduser().exists() else name

    adapters = []
    for folder in options.adapters:
        earlier = checkpoints.read_record(Path(folder, checkpoints.MANIFEST)).get("adapters")
        adapters += [*(earlier if isinstance(earlier, list) else ()), abspath(folder)]
    return {
        "base_model": abspath(options.model),
        "base_revision": options.model_revision,
        "base_bits": options.quant_bits,
        "tuner_type": options.tuner_type,
        "adapters": adapters,
    }

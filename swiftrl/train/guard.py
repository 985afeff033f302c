"""A step whose loss or gradients are NaN or inf is skipped, and its rows are named. Several in a row stop the run."""

from torch import Tensor

from swiftrl.console import notice
from swiftrl.distributed.mesh import Mesh
from swiftrl.runs.folder import RunFolder

PATIENCE = 5  # steps in a row
ROWS_SHOWN = 5  # on the console


class NonFiniteGuard:
    def __init__(self, folder: RunFolder, mesh: Mesh) -> None:
        self.folder = folder
        self.mesh = mesh
        self.streak = 0
        self._micro_batches: list[tuple[Tensor, list[str]]] = []  # the step's losses, each with its rows

    def watch(self, loss: Tensor, locations: list[str]) -> Tensor:
        """Propagate a NaN or inf loss into the gradients, so that after the all-reduce every rank skips the step."""
        self._micro_batches.append((loss.detach(), locations))
        return loss * (1 + 0 * loss.detach())

    def end_step(self, step: int, was_applied: bool, can_rescale: bool) -> None:
        """Every rank must call it. With `can_rescale`, float16's loss scaler can still fix overflowing gradients."""
        micro_batches, self._micro_batches = self._micro_batches, []
        if was_applied:
            self.streak = 0
            return
        checked, _ = self.mesh.concatenate([(bool(loss.isfinite()), locations) for loss, locations in micro_batches])
        at_fault = [(is_finite, locations) for is_finite, locations in checked if not is_finite]
        if can_rescale and not at_fault:
            return
        self.streak += 1
        what = "loss" if at_fault else "gradient"
        rows = sorted(
            {row for _, locations in at_fault or checked for row in locations}, key=lambda row: (len(row), row)
        )
        self.folder.append("skipped_steps.jsonl", [{"step": step, "reason": f"{what} not finite", "rows": rows}])
        more = f" and {len(rows) - ROWS_SHOWN} more, in skipped_steps.jsonl" if len(rows) > ROWS_SHOWN else ""
        notice(f"step {step} is skipped: its {what} is NaN or inf. Its rows: {', '.join(rows[:ROWS_SHOWN])}{more}.")

    @property
    def reason_to_stop(self) -> str | None:
        if self.streak < PATIENCE:
            return None
        return (
            f"{self.streak} steps in a row had a NaN or inf loss or gradient; none changed the weights. Check the rows "
            "in skipped_steps.jsonl, lower --learning_rate, or use --torch_dtype bfloat16 or float32."
        )

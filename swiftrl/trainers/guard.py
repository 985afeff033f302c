"""Steps whose loss or gradients are not finite: they are skipped, their rows are named, and several stop the run."""

from accelerate.utils import gather_object
from torch import Tensor

from swiftrl.console import notice, printable
from swiftrl.data.encode import Example
from swiftrl.runs.folder import RunFolder

PATIENCE = 5  # steps in a row
NAMED = 5  # rows, on the console


class Guard:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.streak = 0
        self._pieces: list[tuple[Tensor, list[str]]] = []

    def watched(self, loss: Tensor, examples: list[Example]) -> Tensor:
        """The loss, with gradients that are not finite if it is not. So those alone decide, and on all ranks alike."""
        self._pieces.append((loss.detach(), [example["place"] for example in examples if "place" in example]))
        return loss * (1 + 0 * loss.detach())

    def conclude(self, step: int, applied: bool, scaling: bool) -> None:
        """Every rank must call it. With `scaling`, float16's loss scaler can still mend an overflow."""
        pieces, self._pieces = self._pieces, []
        if applied:
            self.streak = 0
            return
        verdicts = gather_object([(bool(loss.isfinite()), places) for loss, places in pieces])
        at_fault = [verdict for verdict in verdicts if not verdict[0]]
        if scaling and not at_fault:
            return
        self.streak += 1
        what = "loss" if at_fault else "gradient"
        rows = sorted({place for _, places in at_fault or verdicts for place in places}, key=lambda p: (len(p), p))
        self.folder.append("skipped_steps.jsonl", [{"step": step, "reason": f"{what} not finite", "rows": rows}])
        more = f" and {len(rows) - NAMED} more, in skipped_steps.jsonl" * (len(rows) > NAMED)
        notice(
            printable(f"step {step} is skipped: its {what} is not finite. Its rows: {', '.join(rows[:NAMED])}{more}.")
        )

    @property
    def complaint(self) -> str | None:
        if self.streak < PATIENCE:
            return None
        return (
            f"{self.streak} steps in a row were not finite; none changed the weights. Check the rows in "
            "skipped_steps.jsonl, lower --learning_rate, or use --torch_dtype bfloat16 or float32."
        )

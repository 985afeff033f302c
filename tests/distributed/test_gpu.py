"""What only a real GPU can show."""

import pytest
import torch

from swiftrl.runs.gpu import Utilisation
from tests import tiny
from tests.distributed.outcomes import TRAINING, outcome
from tests.distributed.test_zero import ZERO2, ZERO3, ZERO3_OFFLOAD
from tests.running import argv, assert_close, on_ranks

pytestmark = [pytest.mark.gpu, pytest.mark.real_gpu]


@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_zero_gives_one_processs_losses(method, model_folder, tmp_path):
    rows, count = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.rows(24)), min(2, torch.cuda.device_count())

    def words(size, layout=""):
        batch = f"--per_device_train_batch_size {size} --gradient_accumulation_steps 1"
        return argv(method, model_folder(), rows, f"{TRAINING} {batch} --use_cpu false {layout}")

    halves = [f"{ZERO3} --torch_dtype bfloat16", f"{ZERO2} --torch_dtype float16 --tuner_type lora"]
    cases = [words(4, layout) for layout in (ZERO2, ZERO3, ZERO3_OFFLOAD, *halves)]
    (results, *_), _ = on_ranks(outcome, cases, tmp_path, count)
    alone = outcome(words(4 * count))
    for got in results[:3]:
        assert_close(got.logged("grad_norm"), alone.logged("grad_norm"))
    for got in results[3:]:
        assert "variable-length attention" in got.mode and len(got.logged("loss")) == 3
        if method != "grpo":  # which samples other tokens in half precision
            assert got.logged("loss")[0] == pytest.approx(alone.logged("loss")[0], rel=0.02)


def test_utilisation_is_read():
    watcher, x = Utilisation.of(torch.device("cuda")), torch.randn(4096, 4096, device="cuda")
    readings = []
    while len(readings) < 10:
        (x @ x).sum().item()
        readings += watcher.take()
    watcher.stop()
    assert 10 < max(readings) <= 100

from pathlib import Path

import pytest
from accelerate.state import AcceleratorState

from swiftrl.cli import main
from tests.running import logged
from tests.tasks.cases import CASES, train


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "family"), [("single", "qwen2"), ("infonce", "qwen2"), ("generative", "qwen2"), ("infonce", "bert")]
)
def test_a_gpu_in_bfloat16_gives_about_the_cpus_loss(name, family, any_folder, capsys):
    train(any_folder(family), CASES[name], "--output_dir cpu")
    AcceleratorState._reset_state(reset_partial_state=True)
    train(any_folder(family), CASES[name], "--use_cpu false --torch_dtype bfloat16 --max_tokens_per_micro_batch 200")
    assert main(["infer", "--adapters", "out/checkpoint-2", "--val_dataset", "rows.jsonl"]) == 0
    assert "Falling back" not in capsys.readouterr().err
    for metric in ("loss", "eval_loss"):
        assert logged(Path("out"), metric) == pytest.approx(logged(Path("cpu"), metric), rel=0.05)

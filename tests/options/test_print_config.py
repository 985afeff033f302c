"""--print_config refuses what a run would refuse from the flags alone, with the same message."""

from pathlib import Path

import pytest

from swiftrl.cli import main
from tests import tiny
from tests.running import argv


@pytest.mark.parametrize(
    ("method", "flags"),
    [
        ("sft", "--optim adam_w"),
        ("sft", "--optim_args scale"),
        ("sft", "--optimizer muon --optim_args momentum=much"),
        ("sft", "--lr_scheduler_type cosine_with_min_lr"),
        ("sft", """--lr_scheduler_type cosine --lr_scheduler_kwargs '{"floor": 1}'"""),
        ("sft", "--lr_scheduler_type reduce_lr_on_plateau"),
        ("sft", "--val_dataset rows.jsonl --load_best_model_at_end true --save_strategy epoch --eval_steps 5"),
        (
            "sft",
            "--val_dataset rows.jsonl --load_best_model_at_end --save_strategy steps --save_steps 7 --eval_steps 5",
        ),
        ("sft", "--target_parameters weight --lora_dropout 0.1"),
        ("sft", "--dataset rows.jsonl#0"),
        ("sft", "--deepspeed zero2 --torch_dtype bfloat16 --bf16 false"),
        ("sft", "--tuner_type prompt_tuning"),
        ("sft", "--callbacks absent"),
        ("dpo", "--loss_type grpo"),
        ("gkd", """--teacher_model model --teacher_deepspeed '{"zero_optimization": {"stage": 7}}'"""),
        ("sft", "--val_dataset rows.jsonl --predict_with_generate true --reward_funcs acuracy"),
        ("sft", "--val_dataset rows.jsonl --predict_with_generate true --reward_funcs format format"),
        ("gkd", "--teacher_model model --lmbda 1 --multi_turn_scheduler absent"),
    ],
)
def test_both_give_one_message(method, flags, model_folder, capsys):
    Path("model").symlink_to(model_folder())
    words, errors = argv(method, "model", tiny.write_jsonl(Path("rows.jsonl"), tiny.rows(8)), flags), []
    for more in ([], ["--print_config", "true"]):
        assert main(words + more) == 2
        errors.append(capsys.readouterr().err.partition("swiftrl: error: ")[2])
    assert errors[0] == errors[1] != ""

"""Every method still computes what the released version did.

`python -m tests.methods.test_recorded > tests/methods/recorded.json` records the version that is imported.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tests import tiny
from tests.running import argv, build, record

COMMON = (
    "--max_steps 3 --per_device_train_batch_size 4 --gradient_accumulation_steps 2 --dataset_shuffle true "
    "--train_dataloader_shuffle true --max_tokens_per_micro_batch 4096"
)
CASES = {
    **{method: (method, "") for method in ("sft", "dpo", "kto", "orpo", "simpo", "cpo", "rm", "grpo", "ppo")},
    "gkd": ("gkd", "--teacher_model teacher --lmbda 0.5"),
    "dapo": ("grpo", "--loss_type dapo --steps_per_generation 4 --overlong_filter true --epsilon 0.01"),
    "gspo": ("grpo", "--importance_sampling_level sequence --num_iterations 2 --tuner_type full"),
    "rloo": ("grpo", "--advantage_estimator rloo"),
}


def measured(name):
    """The losses, the gradients' norms and projections, the metrics' names, and the prompts in the order sampled."""
    for folder, family in (("policy", "llama"), ("teacher", "qwen3")):
        tiny.model(family).save_pretrained(folder)
        tiny.tokenizer().save_pretrained(folder)
    method, flags = CASES[name]
    trainer = build(argv(method, "policy", tiny.write_jsonl(Path("rows.jsonl"), tiny.rows(12)), f"{COMMON} {flags}"))
    prompts = []
    if trainer.options.has_sampler:
        engine = trainer.method.generation.engine
        generate = engine.generate

        def noting(requests, sampling):
            prompts.extend(sum(request.prompt_ids) for request in requests)
            return generate(requests, sampling)

        engine.generate = noting
    steps = record(trainer)
    gradients = [torch.cat([each[key].flatten() for key in sorted(each)]).double() for each in steps.gradients]
    direction = torch.arange(len(gradients[0]), dtype=torch.double).sin()
    return {
        "losses": steps.losses,
        "gradient_norms": [gradient.norm().item() for gradient in gradients],
        "projections": [(gradient @ direction / gradient.norm()).item() for gradient in gradients],
        "metrics": " ".join(sorted(key for key in steps.logs[0] if not key.startswith("time/"))),
        "prompts": " ".join(map(str, prompts)),
    }


@pytest.mark.parametrize("name", CASES)
def test_a_method_gives_what_was_recorded(name):
    found, expected = measured(name), json.loads(Path(__file__).with_name("recorded.json").read_text())[name]
    assert found["prompts"] == expected["prompts"]
    assert set(found["metrics"].split()) >= set(expected["metrics"].split())
    for key in ("losses", "gradient_norms", "projections"):
        assert found[key] == pytest.approx(expected[key], rel=1e-5, abs=1e-5), key


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as place, contextlib.chdir(place), contextlib.redirect_stdout(sys.stderr):
        recorded = {name: measured(name) for name in CASES}
    print(json.dumps(recorded, indent=1))

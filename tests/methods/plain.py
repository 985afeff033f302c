"""Plain transformers models that score one row at a time from full logits, for checking formulas written out."""

import copy
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.methods.test_against_trl import BATCH, ROWS, text_pairs
from tests.running import Steps, argv, assert_close, build, record

TOKENIZER = tiny.tokenizer()
PAIRS = [[TOKENIZER(text)["input_ids"] for text in pair.values()] for pair in text_pairs()]  # prompt, chosen, rejected


@dataclass
class Seen:
    trainer: object
    steps: Steps
    rollouts: list  # of (prompt ids, completion)

    def policy(self, step=0):
        """As that step began."""
        model = load(self.trainer.options.model)
        if config := getattr(self.trainer.model, "peft_config", None):
            model = get_peft_model(model, copy.deepcopy(config["default"]))
        return self.restored(model, step)

    def restored(self, model, step, prefix=""):
        with torch.no_grad():
            for name, parameter in model.named_parameters(prefix):
                if parameter.requires_grad:
                    parameter.copy_(self.steps.weights[step][name])
        return model

    def check(self, loss, models, step=0):
        """`models` has the plain ones by the prefix of their weights' names."""
        loss.backward()
        expected = {n: p.grad for prefix, m in models.items() for n, p in m.named_parameters(prefix) if p.requires_grad}
        assert self.steps.gradients[step].keys() == expected.keys()
        assert max(gradient.norm() for gradient in expected.values()) > 1e-4
        for name, gradient in expected.items():
            assert_close(self.steps.gradients[step][name], gradient, name)
        assert abs(self.steps.losses[step] - loss.item()) <= 1e-4 * abs(loss.item()) + 1e-6


def observe(method, folder, flags="", rows=ROWS):
    data = tiny.write_jsonl(Path("rows.jsonl"), rows)
    trainer, rollouts = build(argv(method, folder, data, f"{BATCH} --max_steps 1 {flags}")), []
    if trainer.options.has_sampler:
        generate = trainer.method.generation.engine.generate

        def noting(requests, sampling):
            completions = generate(requests, sampling)
            prompts = [list(request.prompt_ids) for request in requests for _ in range(request.count)]
            rollouts.append(list(zip(prompts, completions, strict=True)))
            return completions

        trainer.method.generation.engine.generate = noting
    return Seen(trainer, record(trainer), rollouts)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype="float32")


def distributions(model, prompt, completion, temperature=1.0):
    logits = model(input_ids=torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(dim=-1)


def log_probs(model, prompt, completion, temperature=1.0):
    return distributions(model, prompt, completion, temperature)[range(len(completion)), completion]


def text_of(completion):
    return TOKENIZER.decode(completion.token_ids).removesuffix("<|im_end|>")


def mean(values):
    values = list(values)
    return sum(values) / len(values)

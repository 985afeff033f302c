"""The preference methods and reward models, against their papers' formulas and against TRL's trainers."""

import math
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from peft import AutoPeftModelForSequenceClassification, PeftModel
from torch import sigmoid
from torch.nn.functional import logsigmoid
from transformers import AutoModelForSequenceClassification
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from tests import tiny
from tests.methods.plain import PAIRS, TOKENIZER, load, log_probs, mean, observe
from tests.methods.test_against_trl import COMMON, ROWS, stock, text_pairs
from tests.running import assert_close, assert_same_steps, record, reward_model_of

FULL, BETA, DOUBT = "--tuner_type full", 0.3, 0.1
MICRO_BATCHES = [PAIRS[:4], PAIRS[4:]]


def smoothed(logits, doubt=DOUBT):
    return -(1 - doubt) * logsigmoid(logits) - doubt * logsigmoid(-logits)


def exo(logits):
    chance = sigmoid(logits)
    return chance * (chance / (1 - DOUBT)).log() + (1 - chance) * ((1 - chance) / DOUBT).log()


def discopop(logits, tau=0.05):
    return (1 - sigmoid(logits / tau)) * -logsigmoid(logits) + sigmoid(logits / tau) * torch.exp(-logits)


def nll(model, pairs):
    return -torch.cat([log_probs(model, prompt, chosen) for prompt, chosen, _ in pairs]).mean()


def totals(model, pairs, tail=1.0):
    """[pairs, chosen and rejected]. Tokens beyond the shorter response count `tail` times."""
    rows = []
    for prompt, *responses in pairs:
        scores, shared = [log_probs(model, prompt, response) for response in responses], min(map(len, responses))
        rows.append(torch.stack([score[:shared].sum() + tail * score[shared:].sum() for score in scores]))
    return torch.stack(rows)


def dpo_losses(policy, reference, pairs):
    own, anchor = totals(policy, pairs), totals(reference, pairs).detach()
    lengths = torch.tensor([[len(chosen), len(rejected)] for _, chosen, rejected in pairs])
    (good, bad), (good_mean, bad_mean) = BETA * (own - anchor).T, ((own - anchor) / lengths).T
    margins, anchor_margins = own[:, 0] - own[:, 1], anchor[:, 0] - anchor[:, 1]
    return {
        "sigmoid": smoothed(good - bad),
        "hinge": torch.relu(1 - (good - bad)),
        "ipo": (good_mean - bad_mean - 1 / (2 * BETA)) ** 2,
        "robust": (-(1 - DOUBT) * logsigmoid(good - bad) + DOUBT * logsigmoid(bad - good)) / (1 - 2 * DOUBT),
        "exo_pair": exo(good - bad),
        "nca_pair": -logsigmoid(good) - (logsigmoid(-good) + logsigmoid(-bad)) / 2,
        "bco_pair": -logsigmoid(good) - logsigmoid(-bad),
        "sppo_hard": ((good - 0.5) / BETA) ** 2 + ((bad + 0.5) / BETA) ** 2,
        "aot": smoothed(BETA * (margins.sort().values - anchor_margins.sort().values)),
        "aot_unpaired": smoothed(good.sort().values - bad.sort().values),
        "apo_zero": 1 - sigmoid(good) + sigmoid(bad),
        "apo_down": sigmoid(good) + 1 - sigmoid(good - bad),
        "discopop": discopop(good - bad),
        "sft": nll(policy, pairs),
    }


@pytest.mark.parametrize(
    "weights",
    [
        {"sigmoid": 1},
        {"hinge": 1, "ipo": 0.3, "robust": 2, "exo_pair": 1.5},
        {"nca_pair": 1, "bco_pair": 0.7, "sppo_hard": 0.01, "discopop": 0.2},
        {"aot": 1, "aot_unpaired": 0.5, "apo_zero": 2, "apo_down": 3, "sft": 0.4},
    ],
)
def test_dpo_losses(weights, model_folder):
    listed = f"--loss_type {' '.join(weights)} --loss_weights {' '.join(map(str, weights.values()))}"
    seen = observe("dpo", model_folder(), f"{listed} --beta {BETA} --label_smoothing {DOUBT}")
    policy, reference = seen.policy(), load(model_folder())
    terms = [dpo_losses(policy, reference, pairs) for pairs in MICRO_BATCHES]
    seen.check(
        mean(sum(weight * term[name].mean() for name, weight in weights.items()) for term in terms), {"": policy}
    )
    if "sigmoid" not in weights:  # TRL's ignores smoothing
        config = {"loss_type": list(weights), "loss_weights": list(weights.values()), "label_smoothing": DOUBT}
        assert_same_steps(seen.steps, record(stock("dpo", model_folder(), True, beta=BETA, **config)))


def test_discopops_temperature(model_folder):
    seen = observe("dpo", model_folder(), f"--loss_type discopop --discopop_tau 2 --beta {BETA}")
    policy = seen.policy()
    good, bad = BETA * (totals(policy, PAIRS) - totals(load(model_folder()), PAIRS).detach()).T
    seen.check(discopop(good - bad, tau=2).mean(), {"": policy})


def test_rpo_and_length_desensitising(model_folder):
    seen = observe("dpo", model_folder(), f"--rpo_alpha 0.7 --ld_alpha 0.2 {FULL} --max_tokens_per_micro_batch 40")
    policy, reference = seen.policy(), load(model_folder())
    good, bad = (totals(policy, PAIRS, 0.2) - totals(reference, PAIRS, 0.2).detach()).T
    seen.check(smoothed(0.1 * (good - bad), 0).mean() + 0.7 * mean(nll(policy, p) for p in MICRO_BATCHES), {"": policy})
    assert seen.steps.logs[0]["nll_loss"] == pytest.approx(nll(policy, PAIRS).item(), rel=1e-4)


@pytest.mark.parametrize("precompute", [False, True])
@pytest.mark.parametrize(
    "flags",
    [
        "--ref_model {other}",
        "--ref_adapters ref",
        "--ref_adapters ref --adapters start",
        f"--ref_adapters ref {FULL}",
        FULL,
    ],
)
def test_other_references(flags, precompute, model_folder):
    for seed, name in enumerate(("ref", "start"), 5):
        tiny.perturb(tiny.model("llama", lora=True), seed).save_pretrained(name)
    flags = flags.format(other=model_folder("qwen3"))
    seen = observe("dpo", model_folder(), f"{flags} --precompute_ref_log_probs {precompute} --val_dataset rows.jsonl#3")
    policy, reference = seen.policy(), load(model_folder("qwen3" if "ref_model" in flags else "llama"))
    reference = PeftModel.from_pretrained(reference, "ref") if "ref_adapters" in flags else reference
    good, bad = (totals(policy, PAIRS) - totals(reference, PAIRS).detach()).T
    loss = smoothed(0.1 * (good - bad), 0).mean()
    seen.check(loss, {"": policy})
    assert (seen.trainer.runner.models.reference is None) == (precompute or not ("ref_model" in flags or FULL in flags))
    if precompute:  # the only passes without gradients are the evaluation's three
        assert [trains for trains, _ in seen.steps.passes].count(False) == 3
        assert not any(p.numel() for model in seen.trainer.runner.models.independent for p in model.parameters())


def stock_pairs(trainer, config, folder, **settings):
    arguments = config(**COMMON, remove_unused_columns=False, gradient_checkpointing=False, **settings)
    data = Dataset.from_list(text_pairs())
    return record(trainer(load(folder), args=arguments, train_dataset=data, processing_class=tiny.tokenizer()))


@pytest.mark.parametrize(
    ("method", "kind", "alpha"),
    [("cpo", "sigmoid", 1), ("cpo", "hinge", 0.5), ("cpo", "ipo", 1), ("simpo", "simpo", 0), ("simpo", "simpo", 1)],
)
def test_cpo_and_simpo(method, kind, alpha, model_folder):
    flags = f"--loss_type {kind} --cpo_alpha {alpha} --beta {BETA} --simpo_gamma 0.4 --label_smoothing {DOUBT}"
    seen = observe(method, model_folder(), f"{flags} {FULL}")
    policy = seen.policy()
    lengths = torch.tensor([[len(chosen), len(rejected)] for _, chosen, rejected in PAIRS])
    good, bad = (totals(policy, PAIRS) / (lengths if kind in ("ipo", "simpo") else 1)).T
    preference = {
        "sigmoid": smoothed(BETA * (good - bad)),
        "hinge": torch.relu(1 - BETA * (good - bad)),
        "ipo": (good - bad - 1 / (2 * BETA)) ** 2,
        "simpo": smoothed(BETA * (good - bad) - 0.4),
    }[kind]
    seen.check(preference.mean() + alpha * mean(nll(policy, pairs) for pairs in MICRO_BATCHES), {"": policy})
    settings = {"loss_type": kind, "cpo_alpha": alpha, "beta": BETA, "simpo_gamma": 0.4, "label_smoothing": DOUBT}
    assert_same_steps(seen.steps, stock_pairs(CPOTrainer, CPOConfig, model_folder(), **settings))
    assert len(seen.trainer.runner.models.all) == 1 and all(trains for trains, _ in seen.steps.passes)


def test_orpo(model_folder):
    seen = observe("orpo", model_folder(), f"--beta 0.5 {FULL}")
    policy = seen.policy()
    good, bad = torch.stack([torch.stack([log_probs(policy, p, r).mean().exp() for r in both]) for p, *both in PAIRS]).T
    odds_ratio = (good / (1 - good)) / (bad / (1 - bad))
    loss = mean(nll(policy, pairs) for pairs in MICRO_BATCHES) - 0.5 * logsigmoid(odds_ratio.log()).mean()
    seen.check(loss, {"": policy})
    # TRL's NLL covers the prompt too, so what beta adds is compared.
    ours = [seen.steps, observe("orpo", model_folder(), f"--beta 9 {FULL}").steps]
    theirs = [stock_pairs(ORPOTrainer, ORPOConfig, model_folder(), beta=beta) for beta in (0.5, 9)]
    for name in ours[0].gradients[0]:
        assert_close(*(high.gradients[0][name] - low.gradients[0][name] for low, high in (ours, theirs)), name)


@pytest.mark.parametrize(("size", "tuner"), [(4, "full"), (4, "lora"), (1, "full")])
def test_kto(size, tuner, model_folder):
    batch = f"--per_device_train_batch_size {size} --gradient_accumulation_steps {8 // size}"
    # Another model as the reference gives a KL that is clamped in some micro-batches and not in others.
    flags = f"{batch} --tuner_type {tuner} --desirable_weight 0.7 --undesirable_weight 1.3 --beta 0.05"
    seen = observe("kto", model_folder(), f"{flags} --ref_model {model_folder('qwen3')}")
    policy, reference, losses, kls = seen.policy(), load(model_folder("qwen3")), [], []

    def log_ratio(prompt, response):
        return (log_probs(policy, prompt, response) - log_probs(reference, prompt, response).detach()).sum()

    for first in range(0, 8, size):
        places = range(first, first + size)
        others = [first + (place - 1) % size if size > 1 else place - 1 for place in places]
        kls.append(mean(log_ratio(PAIRS[own][0], PAIRS[other][1]) for own, other in zip(places, others, strict=True)))
        for place in places:
            gain = 0.05 * (log_ratio(*PAIRS[place][:2]) - kls[-1].detach().clamp(min=0))
            losses.append(0.7 * (1 - sigmoid(gain)) if ROWS[place]["label"] else 1.3 * (1 - sigmoid(-gain)))
    assert max(kls) > 0 and (size > 1 or min(kls) < 0)
    seen.check(mean(losses), {"": policy})
    if (size, tuner) == (4, "full"):
        rows = [
            {"prompt": pair["prompt"], "completion": pair["chosen"], "label": row["label"]}
            for pair, row in zip(text_pairs(), ROWS, strict=True)
        ]
        arguments = trl.KTOConfig(**COMMON, beta=0.05, desirable_weight=0.7, undesirable_weight=1.3)
        shuffled = list(Dataset.from_dict({"place": range(8)}).shuffle(seed=42)["place"])  # as TRL will shuffle them
        data = Dataset.from_list([rows[shuffled.index(place)] for place in range(8)])
        theirs = trl.KTOTrainer(
            load(model_folder()), reference, arguments, train_dataset=data, processing_class=tiny.tokenizer()
        )
        assert_same_steps(seen.steps, record(theirs))


def conversations(row):
    return row["messages"], [row["messages"][0], {"role": "assistant", "content": row["rejected_response"]}]


def rewards(model, tokenizer):
    """[rows, chosen and rejected], as a user of plain transformers would get them."""
    ids = [tokenizer.apply_chat_template(side, return_tensors="pt") for row in ROWS for side in conversations(row)]
    return torch.cat([model(**row).logits[0] for row in ids]).view(-1, 2)


def test_reward_model():
    folder = tiny.classifier("start")
    rows = [row | {"margin": index / 4} for index, row in enumerate(ROWS)]
    seen = observe("rm", folder, f"{FULL} --center_rewards_coefficient 0.2 --max_tokens_per_micro_batch 90", rows)
    model = seen.restored(AutoModelForSequenceClassification.from_pretrained(folder), 0)
    good, bad = rewards(model, TOKENIZER).T
    loss = -logsigmoid(good - bad - torch.arange(8) / 4).mean() + 0.2 * ((good + bad) ** 2).mean()
    seen.check(loss, {"": model})
    assert seen.steps.logs[0]["rewards/accuracies"] == (good > bad).float().mean()
    assert sum(seen.steps.trained_tokens) < 0.8 * sum(2 * len(p) + len(c) + len(r) for p, c, r in PAIRS)

    data = [dict(zip(("chosen", "rejected", "margin"), (*conversations(r), r["margin"]), strict=True)) for r in rows]
    theirs = trl.RewardTrainer(
        AutoModelForSequenceClassification.from_pretrained(folder),
        trl.RewardConfig(**COMMON, center_rewards_coefficient=0.2),
        train_dataset=Dataset.from_list(data),
        processing_class=tiny.tokenizer(),
    )
    assert_same_steps(seen.steps, record(theirs))


@pytest.mark.parametrize(
    ("family", "flags"), [("qwen2", FULL), ("gpt2", FULL), ("llama", ""), ("llama", "--adapters start")]
)
def test_a_reward_models_checkpoint_scores_alike_everywhere(family, flags, model_folder):
    """In training, in plain transformers, and as --reward_model. This template ends in the pad token."""
    model = tiny.model(family)
    model.save_pretrained("base")
    tiny.other_tokenizer().save_pretrained("base")
    tiny.model("llama", lora=True).save_pretrained("start")
    seen = observe("rm", "base", f"{flags} --save_strategy steps --val_dataset rows.jsonl --learning_rate 0.5")
    checkpoint = Path(seen.trainer.args.output_dir, "checkpoint-1")
    if FULL in flags:
        plain = AutoModelForSequenceClassification.from_pretrained(checkpoint)
    else:
        plain = AutoPeftModelForSequenceClassification.from_pretrained(checkpoint, num_labels=1, pad_token_id=0)
    expected = rewards(plain.eval(), tiny.other_tokenizer()).mean(dim=0).tolist()
    (logged,) = [row for row in seen.trainer.state.log_history if "eval_loss" in row]
    assert [logged["eval_rewards/chosen"], logged["eval_rewards/rejected"]] == pytest.approx(expected, abs=1e-4)
    assert not math.isclose(*expected, abs_tol=1e-3)

    judge = reward_model_of(observe("grpo", model_folder(), f"--reward_model {checkpoint}").trainer)
    scores = judge([{"messages": side} for row in ROWS for side in conversations(row)])
    assert_close(scores, rewards(plain, tiny.other_tokenizer()).flatten().detach())

"""GRPO's losses and estimators, against their papers' formulas and against TRL's trainer."""

import math
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from safetensors.torch import load_file

from tests import tiny
from tests.methods.plain import distributions, load, log_probs, mean, observe, text_of
from tests.methods.test_against_trl import BATCH, COMMON, ROWS, prompt_text, stock
from tests.rewards_plugin import checksum, digits, half_dead
from tests.running import argv, assert_close, assert_same_steps, build, record

# The second step trains on the first one's rollout again, so its ratios are not 1.
TWICE = "--num_iterations 2 --max_steps 2 --learning_rate 0.1"
NARROW = "--epsilon 0.02 --epsilon_high 0.03"
GENTLE = "--learning_rate 0.003"  # or every completion would be clipped
ONE_MICRO_BATCH = "--per_device_train_batch_size 8 --gradient_accumulation_steps 1"


def advantages(options, rollout, drift):
    texts = [text_of(completion) for _, completion in rollout]
    functions = [{"checksum": checksum, "digits": digits}[name] for name in options.reward_funcs]
    each = torch.tensor([function(texts) for function in functions]).view(len(functions), -1, 4)
    weights = torch.tensor(options.reward_weights)[:, None, None]
    if options.scale_rewards == "gdpo":
        total = (weights * (each - each.mean(2, keepdim=True)) / (each.std(2, keepdim=True) + 1e-4)).sum(0)
        return ((total - total.mean()) / (total.std() + 1e-4)).flatten()
    rewards = (weights * each).sum(0) - options.kl_in_reward * options.beta * drift.view(-1, 4)
    others = (rewards.sum(1, keepdim=True) - rewards) / 3
    centred = rewards - (others if options.advantage_estimator == "rloo" else rewards.mean(1, keepdim=True))
    source = centred if options.advantage_estimator == "reinforce_plus_plus" else rewards
    spread = {"group": source.std(1, keepdim=True) + 1e-4, "batch": source.std() + 1e-4, "none": 1}
    return (centred / spread[options.scale_rewards]).flatten()


def influence(options, drift, token, advantage):
    later = [0 if math.exp(each) > (options.delta or math.inf) else each for each in drift[token:]]
    weight = math.exp(sum(each * 0.5 ** (k / options.fipo_decay_rate) for k, each in enumerate(later)))
    weight = min(
        max(weight, 1 - options.fipo_clip_range * (not options.fipo_clip_high_only)), 1 + options.fipo_clip_range
    )
    is_unsafe = advantage < 0 and math.exp(drift[token]) > options.fipo_safety_threshold
    return min(max(weight, 0.8), 1) if is_unsafe else weight


def token_losses(options, new, old, advantage):
    drift, (kind,) = new - old, options.loss_type
    ratio = {
        "token": drift.exp(),
        "sequence": drift.mean().exp().expand_as(new),
        "sequence_token": drift.mean().exp().detach() * (new - new.detach()).exp(),
    }[options.importance_sampling_level]
    if kind == "real":  # it has no term for each token
        return 0 * new
    if kind == "cispo":
        return -ratio.clamp(max=options.epsilon_high).detach() * advantage * new
    if kind == "sapo":
        tau = options.tau_pos if advantage > 0 else options.tau_neg
        return -advantage * 4 / tau * torch.sigmoid(tau * (ratio - 1))
    clipped = ratio.clamp(1 - options.epsilon, 1 + options.epsilon_high)
    losses = -torch.minimum(ratio.clamp(max=options.delta or 1e9) * advantage, clipped * advantage)
    if kind == "fipo":
        losses = losses * torch.tensor([influence(options, drift.tolist(), t, advantage) for t in range(len(new))])
    drifted = (
        options.off_policy_sequence_mask_delta is not None and -drift.mean() > options.off_policy_sequence_mask_delta
    )
    return losses * float(not (drifted and advantage < 0))


def real_loss(options, drifts, gains, kept):
    """The mean over groups of log(1 + sum of exp(-score) of its better completions), plus the same for the worse."""
    losses = []
    for first in range(0, len(drifts), 4):
        members = [index for index in range(first, first + 4) if kept[index]]
        better = [(-drifts[index].mean() / options.real_tau).exp() for index in members if gains[index] > 0]
        worse = [(drifts[index].mean() / options.real_tau).exp() for index in members if gains[index] <= 0]
        losses.append(sum(better).log1p() + sum(worse).log1p() if better and worse else 0)
    return mean(losses)


def expected_loss(seen, policy):
    options, (rollout,) = seen.trainer.options, seen.rollouts
    full, old_full, anchor_full = (
        [distributions(model, prompt, completion.token_ids, 0.9) for prompt, completion in rollout]
        for model in (policy, seen.policy(0).requires_grad_(False), load(options.model).requires_grad_(False))
    )
    new, old, anchor = (
        [rows[range(len(rows)), c.token_ids] for rows, (_, c) in zip(each, rollout, strict=True)]
        for each in (full, old_full, anchor_full)
    )
    gains = advantages(options, rollout, torch.stack([(o - a).sum() for o, a in zip(old, anchor, strict=True)]))
    entropies = [-(rows.exp() * rows).sum(dim=1).detach() for rows in full]
    least = torch.cat(entropies).quantile(1 - options.top_entropy_quantile)
    rows = []
    for index, (_, completion) in enumerate(rollout):
        back = anchor[index] - new[index]
        losses = token_losses(options, new[index], old[index], gains[index]) * (entropies[index] >= least)
        losses = losses + (not options.kl_in_reward) * options.beta * (back.exp() - back - 1)
        rows.append(losses[:0] if options.overlong_filter and completion.truncated else losses)
    size, (kind,) = options.per_device_train_batch_size, options.loss_type
    if kind in ("bnpo", "real"):
        per_token = mean(torch.cat(rows[first : first + size]).mean() for first in range(0, len(rows), size))
        drifts, kept = list(map(torch.sub, new, old)), [len(row) > 0 for row in rows]
        return per_token + (real_loss(options, drifts, gains, kept) if kind == "real" else 0)
    if kind == "dr_grpo":
        return torch.cat(rows).sum() / (len(rows) * options.max_completion_length)
    return (
        torch.cat(rows).mean()
        if kind in ("dapo", "cispo", "fipo")
        else mean(row.sum() / max(1, len(row)) for row in rows)
    )


# Our flags, and TRL's settings where it has the same.
CASES = {
    "gspo": (f"--importance_sampling_level sequence {NARROW} {GENTLE}",
             {"importance_sampling_level": "sequence"}),
    "gspo by token": (f"--importance_sampling_level sequence_token {NARROW} {GENTLE}", None),
    "bnpo": (f"--loss_type bnpo {NARROW}", None),
    "bnpo, whole": (f"--loss_type bnpo {NARROW} {ONE_MICRO_BATCH}", {"loss_type": "bnpo"}),
    "dr_grpo": (f"--loss_type dr_grpo --scale_rewards none {NARROW}",
                {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "dapo": (f"--loss_type dapo --delta 1.05 {NARROW}", {"loss_type": "dapo", "delta": 1.05}),
    "cispo": ("--loss_type cispo --epsilon_high 1.02", {"loss_type": "cispo"}),
    "sapo": ("--loss_type sapo --tau_pos 3 --tau_neg 6",
             {"loss_type": "sapo", "sapo_temperature_pos": 3, "sapo_temperature_neg": 6}),
    "fipo": ("--loss_type fipo", None),
    "fipo, two-sided": ("--loss_type fipo --fipo_clip_high_only false --fipo_clip_range 0.6 --fipo_decay_rate 2 "
                        "--fipo_safety_threshold 1.01 --delta 1.5", None),
    "real": ("--loss_type real --real_tau 0.3", None),
    "real, filtered": (f"--loss_type real --overlong_filter true {ONE_MICRO_BATCH}", None),
    "entropy": (f"--top_entropy_quantile 0.4 {ONE_MICRO_BATCH}", {"top_entropy_quantile": 0.4}),
    "batch": ("--scale_rewards batch", {"scale_rewards": "batch"}),
    "drifted": ("--off_policy_sequence_mask_delta 0.01", {"off_policy_mask_threshold": 0.01}),
    "overlong": ("--overlong_filter true --beta 0", None),
    "overlong dapo": ("--overlong_filter true --loss_type dapo", None),
    "gdpo": ("--scale_rewards gdpo --reward_funcs checksum digits --reward_weights 1 0.5", None),
    "rloo": ("--advantage_estimator rloo --overlong_filter true", None),
    "rloo, in the loss": ("--advantage_estimator rloo --kl_in_reward false --scale_rewards group", None),
    "reinforce++": ("--advantage_estimator reinforce_plus_plus --tuner_type full", None),
    "in the reward": ("--kl_in_reward true --beta 0.5", None),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
def test_losses_and_estimators(name, model_folder):
    flags, config = CASES[name]
    seen = observe("grpo", model_folder(), f"{TWICE} {flags}")
    policy, options = seen.policy(1), seen.trainer.options
    seen.check(expected_loss(seen, policy), {"": policy}, step=1)
    assert {completion.truncated for _, completion in seen.rollouts[0]} == {False, True}
    if NARROW in flags:
        assert 0 < seen.steps.logs[1]["clip_ratio/region_mean"] < 1
    if config:
        sampled = {}
        for prompt, completion in seen.rollouts[0]:
            sampled.setdefault(tuple(prompt), []).append(completion.token_ids)
        same = "epsilon epsilon_high num_iterations max_steps learning_rate per_device_train_batch_size"
        config = config | {name: getattr(options, name) for name in [*same.split(), "gradient_accumulation_steps"]}
        assert_same_steps(seen.steps, record(stock("grpo", model_folder(), True, sampled, **config)))


@pytest.mark.parametrize("kind", ["fipo", "real"])
def test_a_second_step_in_bfloat16_is_near_the_formula_in_float32(kind, model_folder):
    seen = observe("grpo", model_folder(), f"{TWICE} --loss_type {kind} --torch_dtype bfloat16")
    policy = seen.policy(1)
    (loss := expected_loss(seen, policy)).backward()
    got = torch.cat([gradient.flatten() for gradient in seen.steps.gradients[1].values()])
    expected = torch.cat([policy.get_parameter(name).grad.flatten() for name in seen.steps.gradients[1]])
    assert seen.steps.losses[1] == pytest.approx(loss.item(), abs=0.02)
    assert (got - expected).norm() < 0.15 * expected.norm()


def test_rloo_has_the_advantages_of_trls_trainer(model_folder):
    seen = observe("grpo", model_folder(), "--advantage_estimator rloo --tuner_type full --beta 0.3")
    responses = [completion.token_ids for _, completion in seen.rollouts[0]]
    settings = {"num_generations": 4, "beta": 0.3, "temperature": 0.9, "normalize_advantages": False}
    theirs = trl.RLOOTrainer(
        load(model_folder()),
        lambda **others: checksum([text_of(completion) for _, completion in seen.rollouts[0]]),
        trl.RLOOConfig(**COMMON, **settings),
        Dataset.from_list([{"prompt": "unused"}] * 2),
        processing_class=tiny.tokenizer(),
    )
    tiny.perturb(theirs.model).train()
    theirs._generate_single_turn = lambda *args, **kwargs: responses
    batch = theirs._generate_and_score_completions([{"prompt": prompt_text(row)} for row in ROWS[:2] for _ in range(4)])
    assert_close(
        torch.cat([episode.advantages for episode in seen.trainer.method.buffer.episodes]), batch["advantages"]
    )


@pytest.mark.parametrize("kind", ["grpo", "dr_grpo", "dapo", "cispo", "sapo"])
def test_no_loss_depends_on_the_split(kind, model_folder):
    """Two steps a rollout, with zero-variance groups and filtered completions."""
    flags = f"--loss_type {kind} --generation_batch_size 24 --max_steps 2 --overlong_filter true --beta 0"
    flags += " --reward_funcs half_dead --importance_sampling_level sequence" * (kind in ("grpo", "dapo"))
    whole, *others = (
        observe("grpo", model_folder(), f"{flags} --per_device_train_batch_size {split}").steps
        for split in (
            "12 --gradient_accumulation_steps 1 --padding_free false",
            "1 --gradient_accumulation_steps 12",
            "3 --gradient_accumulation_steps 4 --max_tokens_per_micro_batch 45",
        )
    )
    for steps in others:
        assert_same_steps(steps, whole)


@pytest.mark.parametrize("term", ["--loss_type bnpo", "--top_entropy_quantile 0.5"])
def test_a_micro_batchs_term_keeps_its_micro_batch(term, model_folder, capsys):
    flags = f"{term} --beta 0 --reward_funcs half_dead {ONE_MICRO_BATCH}"
    cut = observe("grpo", model_folder(), f"{flags} --max_tokens_per_micro_batch 30")
    assert "is defined over a micro-batch" in capsys.readouterr().err
    assert len(cut.steps.trained_tokens) == 1
    sampled = {}
    for prompt, completion in cut.rollouts[0]:
        sampled.setdefault(tuple(prompt), []).append(completion.token_ids)
    config = {"loss_type": "bnpo"} if "bnpo" in term else {"top_entropy_quantile": 0.5}
    config |= {"beta": 0.0, "per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    assert_same_steps(cut.steps, record(stock("grpo", model_folder(), True, sampled, half_dead, **config)))


def test_dynamic_sampling_fills_the_rollout_with_live_groups(model_folder, capsys):
    flags = "--dynamic_sample true --reward_funcs half_dead --log_completions true --gradient_accumulation_steps 4"
    seen = observe("grpo", model_folder(), flags)
    (logged,) = tiny.read_jsonl(Path(seen.trainer.args.output_dir, "completions.jsonl"))
    assert logged["solution"][4:8] + logged["solution"][12:] == ["1"] * 4 + ["3"] * 4  # those that were live stay
    assert all(int(row) % 2 for row in logged["solution"]) and all(logged["advantages"])
    log = seen.steps.logs[0]
    assert log["frac_reward_zero_std"] == 0 and log["dynamic_sample/rounds"] == len(seen.rollouts) - 1 > 0
    assert log["dynamic_sample/first_reward"] < log["reward"]

    hopeless = observe("grpo", model_folder(), f"{flags} --reward_funcs constant --max_steps 2 --max_resample_times 2")
    assert len(hopeless.rollouts) == 6 and capsys.readouterr().err.count("found too few groups") == 1


def test_a_warning_names_the_rewards_that_leave_groups_without_variance(model_folder, capsys):
    observe("grpo", model_folder(), "--reward_funcs constant checksum --reward_weights 1 0 --max_steps 7 --beta 0")
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "equal rewards" in line]
    assert "constant gave 0.1 to 100%" in warning and "checksum" not in warning
    observe("grpo", model_folder(), "--reward_funcs constant checksum --max_steps 6 --beta 0")
    assert "equal rewards" not in capsys.readouterr().err


def test_a_synced_reference_follows_the_policy_and_is_resumed(model_folder):
    flags = "--tuner_type full --sync_ref_model true --ref_model_sync_steps 2 --ref_model_mixup_alpha 0.25 --beta 0.5"
    flags += " --max_steps 3 --save_strategy steps --save_steps 2 --offload_ref_model true"
    seen = observe("grpo", model_folder(), flags)
    checkpoint = Path(seen.trainer.args.output_dir, "checkpoint-2")
    saved = load_file(checkpoint / "reference" / "weights.safetensors")
    for name, start in load(model_folder()).named_parameters():
        assert_close(saved[name], 0.75 * start.detach() + 0.25 * seen.steps.weights[2][name], name)
    resumed = build(
        argv("grpo", model_folder(), "rows.jsonl", f"{BATCH} {flags} --resume_from_checkpoint {checkpoint}")
    )
    resumed.train(resume_from_checkpoint=str(checkpoint))
    assert all(map(torch.equal, resumed.model.parameters(), seen.trainer.model.parameters()))


def test_grpo_with_another_reference(model_folder):
    seen = observe("grpo", model_folder(), f"--ref_model {model_folder('qwen3')} --num_generations_eval 1")
    rows = [(prompt, completion.token_ids, 0.9) for prompt, completion in seen.rollouts[0]]
    back = torch.cat([log_probs(load(model_folder("qwen3")), *row) - log_probs(seen.policy(), *row) for row in rows])
    assert len(seen.steps.trained_tokens) == 1
    assert seen.steps.logs[0]["kl"] == pytest.approx((back.exp() - back - 1).mean().item(), rel=1e-3)


def test_the_router_loss_has_one_weight_under_every_loss(model_folder):
    """With equal rewards and no KL term it is the whole loss."""
    flags = "--router_aux_loss_coef 0.5 --reward_funcs constant --beta 0 --loss_type"
    grpo, dapo = (observe("grpo", model_folder("moe"), f"{flags} {kind}").steps for kind in ("grpo", "dapo"))
    assert dapo.losses == pytest.approx(grpo.losses)
    assert dapo.losses[0] == pytest.approx(0.5 * dapo.logs[0]["aux_loss"], rel=1e-4)

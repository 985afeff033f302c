"""The models that a run has beside its policy. All are checked before any weights load."""

import copy
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from swiftrl.console import notice
from swiftrl.data.chat import ChatTemplate
from swiftrl.data.rows import BadRow
from swiftrl.errors import UserError, located, require
from swiftrl.model.aux_model import AuxModel
from swiftrl.model.source import ModelSource
from swiftrl.options.options import Options
from swiftrl.options.zero import zero_stage
from swiftrl.rewards import rm_plugins
from swiftrl.rewards.build import Reward
from swiftrl.rewards.reward_models import RewardModel, open_reward_models
from swiftrl.rewards.styles import REWARD_MODEL
from swiftrl.trainers.sharded_scoring import ShardedScoring


@dataclass(frozen=True)
class AuxModels:
    judges: list[RewardModel]
    reference: AuxModel | None
    teacher: AuxModel | None
    critic: AuxModel | None

    def load(self, options: Options, base: Any) -> dict[str, Any]:
        """All but the judges, as a trainer's arguments. `base` is the policy, before it gets adapters."""
        frozen = {"reference": self.reference, "teacher": self.teacher}
        models = {name: role.frozen() for name, role in frozen.items() if role}
        if self.critic:
            models["critic"] = self.critic.critic(base if self.critic.shares_base(options) else None)
        return models

    def rewards(self, options: Options, device: torch.device) -> tuple[list[Reward], list[Any]]:
        """The judges as rewards, and their models."""
        rewards: list[Reward] = []
        models = [judge.load(device) for judge in self.judges]
        plugins = options.reward_model_plugin or ["default"] * len(models)
        labels = [judge.label for judge in self.judges]
        for judge, model, plugin in zip(self.judges, models, plugins, strict=False):
            try:
                score = rm_plugins[plugin](model=model, template=judge.template)
            except Exception as error:
                raise UserError(f"the reward-model plugin {plugin} could not be created: {located(error)}") from None
            score = ShardedScoring(score, model, judge.probe) if zero_stage(options) == 3 else score
            label = judge.label if labels.count(judge.label) == 1 else f"{judge.label}_{len(rewards)}"
            rewards.append(Reward(judge.name, label, score, REWARD_MODEL))
        return rewards, models

    def lines(self, options: Options) -> list[str]:
        """For the plan."""
        lines = [f"Anchor   {self.reference.name} is the reference"] if self.reference else []
        lines += [f"Teacher  {self.teacher.name}"] if self.teacher else []
        lines += [f"Reward   {next(iter(judge.adapters), judge.name)}" for judge in self.judges]
        if self.critic:
            lines.append(
                f"Critic   from {self.critic.name}" + ", on the policy's base" * self.critic.shares_base(options)
            )
        return lines


def open_aux_models(options: Options, policy: ModelSource, has_media: bool) -> AuxModels:
    def reader(flag: str, name: str, adapters: list[str]) -> AuxModel:
        """A model that reads the policy's own token ids."""
        role = AuxModel.open(flag, name, adapters, options)
        reason = role.mismatch(policy, has_media)
        require(not reason, f"{flag} {role.name} {reason} than --model. Give a model of the same family.")
        require(
            flag == "--critic_model" or not role.is_scorer,
            f"{flag} {role.name} is a reward model. Give a language model.",
        )
        return role

    judges = open_reward_models(options) if options.has_rewards else []
    for judge in judges:
        if has_media and not judge.is_vlm:
            notice(f"--reward_model {judge.name} takes only text, so it scores replies without their pictures.")
    reference = teacher = critic = None
    if options.names_reference:
        reference = reader("--ref_model", options.ref_model or options.model, options.ref_adapters)
    if options.method == "gkd":
        teacher = reader("--teacher_model", options.teacher_model or options.model, options.teacher_adapters)
        _check_end_token(teacher, policy)
    if options.method == "ppo":
        named = reader("--critic_model", options.critic_model, []) if options.critic_model else None
        itself = AuxModel("--critic_model", replace(options), replace(policy, config=copy.deepcopy(policy.config)))
        critic = (named or _judge_as_critic(options, judges, policy, has_media) or itself).as_critic()
    return AuxModels(judges, reference, teacher, critic)


def _check_end_token(teacher: AuxModel, student: ModelSource) -> None:
    """The student learns to end its completions as the teacher does, so that token must stop it."""
    theirs = teacher.source.tokenizer
    end = theirs.eos_token
    if theirs.chat_template and student.template:
        with suppress(BadRow, ValueError):
            end = ChatTemplate(theirs, teacher.source.stop_ids).end_of_turn
    own_end = student.template.end_of_turn if student.template else student.tokenizer.eos_token
    require(
        end in student.tokenizer.convert_ids_to_tokens(student.stop_ids),
        f"--teacher_model {teacher.name} ends its completions with {end}, and --model with {own_end}, so the student "
        "would never learn to stop. Give a teacher with the same end token, or train the student on its chat template.",
    )


def _judge_as_critic(
    options: Options, judges: list[RewardModel], policy: ModelSource, has_media: bool
) -> AuxModel | None:
    """As in ms-swift, a reward model starts the critic. It must be the only one, and read the policy's tokens."""
    if len(judges) != 1:
        return None
    (judge,) = judges
    try:
        role = AuxModel.open("--critic_model", judge.base, judge.adapters, options)
    except UserError:  # it is no language model
        return None
    return role if role.is_scorer and not role.mismatch(policy, has_media) else None

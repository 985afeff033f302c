"""The models that a run has beside its policy. All are checked before any weights load."""

import copy
import math
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedModel

from swiftrl.commands.agents import environment_rewards
from swiftrl.console import notice
from swiftrl.data.chat import ChatTemplate
from swiftrl.data.rows import BadRow
from swiftrl.errors import UserError, located, require
from swiftrl.model.aux_model import AuxModel
from swiftrl.model.source import ModelSource
from swiftrl.options.options import Options
from swiftrl.options.zero import zero_stage
from swiftrl.redact import redacted
from swiftrl.rewards import rm_plugins
from swiftrl.rewards.build import Reward
from swiftrl.rewards.pool import Pool
from swiftrl.rewards.reward_models import RewardModel, open_reward_models
from swiftrl.rewards.scorer import Scorer
from swiftrl.rewards.scoring import Scoring
from swiftrl.rewards.sharded import ShardedPlugin
from swiftrl.rewards.styles import REWARD_MODEL
from swiftrl.rewards.worker import InProcessWorker
from swiftrl.rollout.collector import Rewards
from swiftrl.rollout.teacher_server import TeacherServer


@dataclass(frozen=True)
class AuxModels:
    reward_models: list[RewardModel]
    reference: AuxModel | None
    teacher: AuxModel | None
    critic: AuxModel | None
    teacher_server: TeacherServer | None = None

    def load_critic(self, options: Options, base: PreTrainedModel) -> PreTrainedModel | None:
        """`base` is the policy, before it gets its adapters."""
        return self.critic and self.critic.critic(base if self.critic.shares_base(options) else None)

    def rewards(self, options: Options, functions: Pool, columns: dict[str, set[str]], device: torch.device) -> Rewards:
        """Load the reward models, and put them beside the reward functions. `columns` has those of each data set."""
        rewards: list[Reward] = []
        models = [each.load(device) for each in self.reward_models]
        plugins = options.reward_model_plugin or ["default"] * len(models)
        labels = [each.label for each in self.reward_models]
        for each, model, plugin in zip(self.reward_models, models, plugins, strict=False):
            try:
                score = rm_plugins[plugin](model=model, template=each.template)
            except Exception as error:
                raise UserError(f"the reward-model plugin {plugin} could not be created: {located(error)}") from None
            score = ShardedPlugin(score, model, each.probe) if zero_stage(options) == 3 else score
            label = each.label if labels.count(each.label) == 1 else f"{each.label}_{len(rewards)}"
            rewards.append(Reward(each.name, label, score, REWARD_MODEL))
        rewards += environment_rewards(options)
        # Under ZeRO-3 every rank must call a reward model equally often, so a call that fails is not tried again.
        retry_seconds = 0 if zero_stage(options) == 3 else math.inf
        return Rewards(
            Scoring(functions, Pool([InProcessWorker(Scorer(rewards, columns))], functions.skips, retry_seconds)),
            models,
            [reward.function for reward in rewards if isinstance(reward.function, ShardedPlugin)],
            completion_log=None,
            has_solutions=any("solution" in names for names in columns.values()),
        )

    def lines(self, options: Options) -> list[str]:
        """The lines that the plan shows for them."""
        lines = [f"Reference {self.reference.name}"] if self.reference else []
        lines += [f"Teacher  {self.teacher.name}"] if self.teacher else []
        if server := self.teacher_server:
            lines.append(f"Teacher  {server.model}, at {redacted(server.url)}")
        lines += [f"Reward   {next(iter(each.adapters), each.name)}" for each in self.reward_models]
        if self.critic:
            shared = ", on the policy's base" if self.critic.shares_base(options) else ""
            lines.append(f"Critic   from {self.critic.name}{shared}")
        return lines


def open_aux_models(options: Options, policy: ModelSource, has_media: bool) -> AuxModels:
    def open_checked(flag: str, name: str, adapters: list[str]) -> AuxModel:
        """Open a model that must read the policy's own token ids."""
        model = AuxModel.open(flag, name, adapters, options)
        reason = model.mismatch(policy, has_media)
        require(not reason, f"{flag} {model.name} {reason} than --model. Give a model of the same family.")
        require(
            flag == "--critic_model" or not model.has_score_head,
            f"{flag} {model.name} is a reward model. Give a language model.",
        )
        return model

    reward_models = open_reward_models(options) if options.calls_rewards else []
    for each in reward_models:
        if has_media and not each.is_vlm:
            notice(f"--reward_model {each.name} takes only text, so it scores completions without their images.")
    reference = teacher = critic = server = None
    if options.names_reference:
        reference = open_checked("--ref_model", options.ref_model or options.model, options.ref_adapters)
    if options.loads_teacher:
        teacher = open_checked("--teacher_model", options.teacher_model or options.model, options.teacher_adapters)
        _check_end_token(teacher, policy)
        teacher = replace(
            teacher, options=replace(teacher.options, deepspeed=options.teacher_deepspeed or options.deepspeed)
        )
        require(
            not (has_media and zero_stage(teacher.options) == 3 and zero_stage(options) != 3),
            "with images, a teacher is sharded only beside a sharded student. Use --deepspeed zero3.",
        )
    elif options.has_teacher:
        require(not has_media, "a teacher server gets only token ids, and the data has media. Use --teacher_model.")
        server = TeacherServer.connect(options, policy.tokenizer)
    if options.spec.has_critic:
        named = open_checked("--critic_model", options.critic_model, []) if options.critic_model else None
        itself = AuxModel("--critic_model", options, replace(policy, config=copy.deepcopy(policy.config)))
        critic = (named or _reward_model_as_critic(options, reward_models, policy, has_media) or itself).as_critic()
    return AuxModels(reward_models, reference, teacher, critic, server)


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


def _reward_model_as_critic(
    options: Options, reward_models: list[RewardModel], policy: ModelSource, has_media: bool
) -> AuxModel | None:
    """As in ms-swift, the critic starts from the reward model, if it is the only one and has the policy's tokens."""
    if len(reward_models) != 1:
        return None
    try:
        model = AuxModel.open("--critic_model", reward_models[0].base, reward_models[0].adapters, options)
    except UserError:  # it is not a language model
        return None
    return model if model.has_score_head and not model.mismatch(policy, has_media) else None

"""From a run's options to its job. Of each model, only the config is read."""

from dataclasses import replace

from swiftrl.model.aux_model import AuxModel, aux_options
from swiftrl.model.source import ModelSource, open_config
from swiftrl.options.options import Options
from swiftrl.planning.job import Job
from swiftrl.planning.lengths import at_limits
from swiftrl.planning.sizes import measure


def build_job(options: Options, source: ModelSource) -> Job:
    """With rows at the flags' limits. ZeRO-3 must not be set up yet."""
    policy = measure(options, source, scores=options.method == "rm")
    batch = options.per_device_train_batch_size * options.gradient_accumulation_steps * options.world_size
    roles: dict[str, AuxModel] = {}
    if options.names_reference or (options.has_reference and options.tuner_type == "full"):
        roles["reference"] = _role("--ref_model", options.ref_model or options.model, options.ref_adapters, options)
    if options.method == "gkd":
        teacher = options.teacher_model or options.model
        roles["teacher"] = _role("--teacher_model", teacher, options.teacher_adapters, options)
    for place, name in enumerate(options.reward_model * options.has_rewards):
        adapters = options.reward_adapters[place : place + 1]
        roles[f"reward {place + 1}" if place else "reward"] = _role("--reward_model", name, adapters, options)
    frozen = {
        name: measure(role.options, role.source, trains=False, scores=name.startswith("reward"))
        for name, role in roles.items()
    }
    job = Job(options, policy, at_limits(options, policy), batch, frozen=frozen)
    if options.method != "ppo":
        return job
    critic = _critic(options, source, roles)
    tuning = replace(critic.options, tuner_type="lora") if critic.options.adapters else critic.options
    sizes = measure(tuning, critic.source, scores=True)
    return replace(job, critic=sizes, critic_shares_base=critic.shares_base(options))


def _role(flag: str, name: str, adapters: list[str], run: Options) -> AuxModel:
    options = aux_options(name, adapters, run)
    return AuxModel(flag, options, open_config(options, flag, scores=flag == "--reward_model"))


def _critic(options: Options, policy: ModelSource, roles: dict[str, AuxModel]) -> AuxModel:
    """As a run picks it, with a vocabulary's size standing for the vocabulary."""
    if options.critic_model:
        return _role("--critic_model", options.critic_model, [], options)
    if len(options.reward_model) == 1:
        configs = policy.config, roles["reward"].source.config
        if len({(config.model_type, config.get_text_config().vocab_size) for config in configs}) == 1:
            return roles["reward"]
    return AuxModel("--critic_model", options, policy)

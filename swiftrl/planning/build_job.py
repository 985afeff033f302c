"""Builds the planner's `Job` from a run's options. It reads only each model's config."""

from dataclasses import replace

from swiftrl.model.aux_model import AuxModel, aux_options
from swiftrl.model.source import ModelSource, open_config
from swiftrl.options.options import Options
from swiftrl.planning.job import Job
from swiftrl.planning.lengths import at_limits
from swiftrl.planning.sizes import measure


def build_job(options: Options, source: ModelSource) -> Job:
    """Build a job whose rows are as long as the flags allow. ZeRO-3 must not be set up yet."""
    policy = measure(options, source, scores=options.spec.has_score_head)
    aux_models: dict[str, AuxModel] = {}
    if options.names_reference or (options.has_reference and options.tuner_type == "full"):
        reference = options.ref_model or options.model
        aux_models["reference"] = _aux_model("--ref_model", reference, options.ref_adapters, options)
    if options.loads_teacher:
        teacher = options.teacher_model or options.model
        aux_models["teacher"] = _aux_model("--teacher_model", teacher, options.teacher_adapters, options)
    if options.calls_rewards:
        for index, name in enumerate(options.reward_model):
            adapters = options.reward_adapters[index : index + 1]
            key = f"reward {index + 1}" if index else "reward"
            aux_models[key] = _aux_model("--reward_model", name, adapters, options)
    frozen = {
        name: measure(aux.options, aux.source, trains=False, scores=name.startswith("reward"))
        for name, aux in aux_models.items()
    }
    job = Job(options, policy, at_limits(options, policy), options.global_batch, frozen=frozen)
    if not options.spec.has_critic:
        return job
    critic = _critic(options, source, aux_models)
    tuning = replace(critic.options, tuner_type="lora") if critic.options.adapters else critic.options
    sizes = measure(tuning, critic.source, scores=True)
    return replace(job, critic=sizes, critic_shares_base=critic.shares_base(options))


def _aux_model(flag: str, name: str, adapters: list[str], run: Options) -> AuxModel:
    options = aux_options(name, adapters, run)
    return AuxModel(flag, options, open_config(options, flag, scores=flag == "--reward_model"))


def _critic(options: Options, policy: ModelSource, aux_models: dict[str, AuxModel]) -> AuxModel:
    """Pick the critic as a run would, but compare vocabulary sizes, since no tokenizer is loaded."""
    if options.critic_model:
        return _aux_model("--critic_model", options.critic_model, [], options)
    if len(options.reward_model) == 1:
        configs = policy.config, aux_models["reward"].source.config
        if len({(config.model_type, config.get_text_config().vocab_size) for config in configs}) == 1:
            return aux_models["reward"]
    return AuxModel("--critic_model", options, policy)

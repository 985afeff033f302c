"""ms-swift's import names, of both generations, as modules that exist in this process alone.

They hide an installed ms-swift on purpose: a plugin that registered its reward there would not be found here.
"""

import logging
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from swiftrl import rewards
from swiftrl.agents import swift_gym, swift_schedulers
from swiftrl.agents.swift_agent import RequestConfig
from swiftrl.agents.swift_records import RECORDS, ChatCompletionResponseChoice, InferRequest
from swiftrl.console import is_first_rank
from swiftrl.data import catalog, preprocessors
from swiftrl.errors import UserError
from swiftrl.imports import install_modules
from swiftrl.options.flag import BOOLEANS
from swiftrl.rewards import extension_points, math_retries
from swiftrl.rewards.rm_plugin import to_device

# Each module exports every name, since a plugin imports only those that its ms-swift version had there.
MODULES = """
    swift swift.utils swift.utils.logger swift.rewards swift.rewards.orm swift.rewards.rm_plugin swift.plugin
    swift.plugin.orm swift.plugin.rm_plugin swift.plugin.multi_turn swift.plugin.env swift.plugin.context_manager
    swift.rollout swift.rollout.multi_turn swift.rollout.gym_env swift.dataset swift.dataset.preprocessor
    swift.dataset.register swift.infer_engine swift.infer_engine.protocol swift.template swift.llm swift.llm.dataset
    swift.llm.dataset.preprocessor swift.llm.dataset.register swift.llm.template swift.llm.infer
    swift.llm.infer.protocol swift.llm.template.template_inputs swift.rollout.agent_loop swift.rollout.openenv_wrapper
    swift.loss swift.loss.base swift.loss.mapping swift.metrics swift.metrics.base swift.metrics.mapping
    swift.optimizers swift.optimizers.base swift.optimizers.mapping swift.callbacks swift.callbacks.base
    swift.callbacks.mapping swift.trainers
"""
# The stock example plugin imports and subclasses these, so they must exist even where only one reward is used.
UNIMPLEMENTED = """
    TransformersEngine PtEngine VllmEngine GRPOVllmEngine InferEngine InferClient Template GenRMPlugin load_dataset
    run_multi_turn
"""
NAMES_BY_MODULE = {
    extension_points: "loss_map BaseLoss per_token_loss_func eval_metrics_map EvalMetrics optimizers_map "
    "OptimizerCallback callbacks_map TrainerCallback",
    swift_schedulers: "RolloutScheduler MultiTurnScheduler multi_turns",
    swift_gym: "Env envs ContextManager context_managers GYMScheduler OpenEnvScheduler OpenEnvWrapper",
    math_retries: "MathTipsScheduler ThinkingModelTipsScheduler SimpleMathEnv",
}
PREPROCESSORS = "RowPreprocessor ResponsePreprocessor MessagesPreprocessor AlpacaPreprocessor AutoPreprocessor"


class Logger(logging.Logger):
    def __init__(self) -> None:
        level = logging.getLevelNamesMapping().get(os.environ.get("LOG_LEVEL", "").upper(), logging.INFO)
        super().__init__("plugin", level if is_first_rank() else logging.ERROR)
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[%(levelname)s:plugin] %(message)s"))
        self.addHandler(handler)
        self._said: set[object] = set()

    def info_once(self, message: str, hash_id: object = None) -> None:
        self._once(logging.INFO, message, hash_id)

    def warning_once(self, message: str, hash_id: object = None) -> None:
        self._once(logging.WARNING, message, hash_id)

    def _once(self, level: int, message: str, hash_id: object) -> None:
        if (hash_id or message) not in self._said:
            self._said.add(hash_id or message)
            self.log(level, message)


def get_env_args(name: str, kind: Callable[[str], object], default: object) -> object:
    text = os.environ.get(name.upper())
    return default if text is None else BOOLEANS[text.lower()] if kind is bool else kind(text)


def _unimplemented(name: str) -> type:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise UserError(
            f"ms-swift's {name} can be imported and subclassed, but swiftrl does not implement it. "
            "Use a reward or data set that does without it."
        )

    return type(name, (), {"__init__": refuse})


def install_aliases() -> None:
    if getattr(sys.modules.get("swift"), "orms", None) is rewards.orms:
        return
    logger = Logger()
    names = {
        **{name: getattr(rewards, name) for name in rewards.__all__},
        **{name: getattr(preprocessors, name) for name in PREPROCESSORS.split()},
        **{name: getattr(catalog, name) for name in ("DatasetMeta", "SubsetDataset", "register_dataset")},
        **{name: _unimplemented(name) for name in UNIMPLEMENTED.split()},
        **{record.__name__: record for record in (*RECORDS, RequestConfig)},
        **{name: getattr(module, name) for module, listed in NAMES_BY_MODULE.items() for name in listed.split()},
        "RolloutResponseChoice": ChatCompletionResponseChoice,
        "remove_response": InferRequest.remove_response,
        "extract_logprobs_from_choice": swift_schedulers.RolloutScheduler._extract_logprobs_from_choice,
        "Messages": list[dict[str, Any]],
        "get_logger": lambda *args, **kwargs: logger,
        "get_env_args": get_env_args,
        "to_device": to_device,
    }
    install_modules(MODULES.split(), names)

"""ms-swift's built-in schedulers and environment. Each checks an answer, and gives a wrong one another try."""

import re
from typing import Any

from swiftrl.agents.swift_gym import Env, envs
from swiftrl.agents.swift_records import ChatCompletionResponseChoice as Choice
from swiftrl.agents.swift_records import RolloutInferRequest
from swiftrl.agents.swift_schedulers import MultiTurnScheduler, multi_turns
from swiftrl.data.rows import Message
from swiftrl.errors import require
from swiftrl.rewards.builtin import MathAccuracy

TRY_AGAIN = "That answer is wrong. Go through your steps carefully, and answer again."
SYSTEM = "Reason between <think> and </think>, then give only the result between <answer> and </answer>."


def _column(request: RolloutInferRequest, name: str) -> Any:
    require(name in request.data_dict, f"the row has no `{name}`. Add that column, or rename one with --columns")
    return request.data_dict[name]


class ThinkingModelTipsScheduler(MultiTurnScheduler):
    """A wrong answer gets one user message that asks for another."""

    tips_prompt = TRY_AGAIN

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.acc_func = kwargs.get("acc_function") or MathAccuracy()

    def check_finished(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> bool:
        if current_turn > 1 or super().check_finished(infer_request, response_choice, current_turn):
            return True
        return bool(self.acc_func([response_choice.message.content], [_column(infer_request, "solution")])[0] == 1)

    def step(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> dict[str, Any]:
        infer_request.messages.append({"role": "user", "content": self.tips_prompt})
        return {"infer_request": infer_request}


class MathTipsScheduler(ThinkingModelTipsScheduler):
    """A wrong reply is cut before its answer, once, and the model continues it after a phrase of doubt."""

    tips_prompt = "Wait, I think I went wrong somewhere,"

    def step(self, infer_request: RolloutInferRequest, response_choice: Choice, current_turn: int) -> dict[str, Any]:
        reasoning = re.split("<answer>|</think>", response_choice.message.content)[0]
        infer_request.messages[-1]["content"] = reasoning + self.tips_prompt
        ids = list(response_choice.token_ids or [])
        cut = len(response_choice.message.content) - len(reasoning)  # characters
        text = self.infer_engine.text_of
        wanted = len(text(ids)) - cut
        while ids and (len(text(ids)) > wanted or not text(ids[-1:])):
            del ids[-max(1, (len(text(ids)) - wanted) // 32) :]
        return {"infer_request": infer_request, "response_token_ids": ids}


class SimpleMathEnv(Env):
    """It asks the row's `problem` until the answer is its `solution`, which scores 1."""

    async def reset(self, config: RolloutInferRequest) -> tuple[str, dict[str, Any], str]:
        self.solution = _column(config, "solution")
        return config.data_dict.get("problem") or config.messages[-1]["content"], {}, SYSTEM

    async def step(self, action: list[Message]) -> tuple[str, float, bool, dict[str, Any]]:
        is_right = MathAccuracy()([action[-1]["content"]], [self.solution])[0] == 1
        return TRY_AGAIN, float(is_right), is_right, {"math_reward": float(is_right)}


multi_turns |= {
    "math_tip_trick": MathTipsScheduler,
    "math_tip_trick_multi_turn": ThinkingModelTipsScheduler,
    "thinking_tips_scheduler": ThinkingModelTipsScheduler,
}
envs["math_env"] = SimpleMathEnv

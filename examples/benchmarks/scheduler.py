"""An ms-swift scheduler that follows each reply with the same user message, until --max_turns."""

from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns
from workloads import FOLLOW_UP


class FollowUp(MultiTurnScheduler):
    def check_finished(self, infer_request, response_choice, current_turn):
        return False

    def step(self, infer_request, response_choice, current_turn):
        infer_request.messages.append({"role": "user", "content": FOLLOW_UP})
        return {"infer_request": infer_request}


multi_turns["follow_up"] = FollowUp

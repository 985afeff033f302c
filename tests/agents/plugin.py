"""Plugins that are written to ms-swift's documented interfaces. Their turns and observations vary with the replies."""

import asyncio
import zlib

from swift.infer_engine.protocol import RolloutOutput
from swift.rewards import ORM, orms
from swift.rollout.gym_env import Env, envs
from swift.rollout.multi_turn import MultiTurnScheduler, multi_turns

WORDS = ["the cat sat", "a dog ran on the red mat", "why", "one two three"]


def number(text):
    return zlib.crc32(text.encode())


class Rooms(Env):
    async def reset(self, config):
        return config.messages[-1]["content"], {}, "the tree"

    async def step(self, action):
        drawn = number(action[-1]["content"])
        await asyncio.sleep(drawn % 3 / 200)
        return WORDS[drawn % 4], drawn % 100 / 100, drawn % 5 == 0, {}

    async def close(self):
        pass


class Appending(MultiTurnScheduler):
    """It adds a result to the reply, with mask 0, and the model continues that message."""

    def check_finished(self, infer_request, response_choice, current_turn):
        return current_turn == 3

    def step(self, infer_request, response_choice, current_turn):
        result = " " + WORDS[number(response_choice.message.content) % 4]
        added = self.tokenizer.encode(result, add_special_tokens=False)
        mask = [1] * len(response_choice.token_ids) + [0] * len(added)
        infer_request.messages[-1]["content"] += result
        return {
            "infer_request": infer_request,
            "response_token_ids": [*response_choice.token_ids, *added],
            "response_loss_mask": mask,
            "rollout_infos": {"results": current_turn},
        }


class Asking(MultiTurnScheduler):
    def check_finished(self, infer_request, response_choice, current_turn):
        return False

    def step(self, infer_request, response_choice, current_turn):
        infer_request.messages.append({"role": "user", "content": WORDS[current_turn % 4] * 3})
        return {"infer_request": infer_request}


class OwnLoop(MultiTurnScheduler):
    """Only the second of its two replies is trained."""

    async def run(self, infer_request, request_config, **kwargs):
        ids = []
        for _ in range(2):
            response = await self.infer_engine.infer_async(infer_request, request_config, **kwargs)
            ids.append(response.choices[0].token_ids)
            infer_request.messages.append({"role": "assistant", "content": response.choices[0].message.content})
            infer_request.messages.append({"role": "user", "content": "why"})
        masks = [[0] * len(ids[0]), [1] * len(ids[1])]
        return RolloutOutput(
            response=response, messages=infer_request.messages[:-1], response_token_ids=ids, response_loss_mask=masks,
            rollout_infos={"own": True},
        )  # fmt: skip


class Looking(Asking):
    """Each observation has one more image, whose colour follows from the reply."""

    def step(self, infer_request, response_choice, current_turn):
        from PIL import Image

        shade = number(response_choice.message.content) % 256
        infer_request.images.append(Image.new("RGB", (16, 16), (shade, 255 - shade, 40 * current_turn)))
        infer_request.messages.append({"role": "user", "content": "the <image> mat"})
        return {"infer_request": infer_request, "rollout_infos": {"images": infer_request.images}}


class WholeEpisode(ORM):
    def __call__(self, completions, rollout_infos, **kwargs):
        return [
            number(text) % 100 / 100 + infos["num_turns"]
            for text, infos in zip(completions, rollout_infos, strict=True)
        ]


envs["rooms"] = Rooms
multi_turns.update(appending=Appending, asking=Asking, own_loop=OwnLoop, looking=Looking)
orms["whole_episode"] = WholeEpisode

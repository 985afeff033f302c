"""Follow the signs: in each of three rooms, one of two doors is open. Naming the other one ends the episode.

It is an environment with ms-swift's interface. Guessing scores 0.29.
"""

import random
import re

from swift.rollout.gym_env import Env, envs

ROOMS = 3
SYSTEM = "Reply with one colour only."


class Signs(Env):
    async def reset(self, config):
        self.random = random.Random(self.env_config["seed"])
        self.rooms_left = ROOMS
        return self.next_room(), {}, SYSTEM

    async def step(self, action):
        words = re.findall(r"[a-z]+", action[-1]["content"].lower())
        if next((word for word in words if word in self.doors), None) != self.open_door:
            return "", 0.0, True, {}
        self.rooms_left -= 1
        return self.next_room(), 1 / ROOMS, self.rooms_left == 0, {}

    async def close(self):
        pass

    def next_room(self):
        self.doors = self.random.sample(self.env_config["colours"], 2)
        self.open_door = self.random.choice(self.doors)
        states = ["open" if door == self.open_door else "locked" for door in self.doors]
        states = ["here", "here"] if self.env_config["blank"] else states
        signs = [f"The {door} door is {state}." for door, state in zip(self.doors, states, strict=True)]
        return " ".join([*signs, "Which door is open?"])


envs["signs"] = Signs

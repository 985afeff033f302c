"""Write clips of one to five beeps, and rows that ask how many there are.

python make_data.py FOLDER
"""

import json
import random
import sys
import wave
from pathlib import Path

import numpy

RATE = 16000

if __name__ == "__main__":
    folder, rng, lines = Path(sys.argv[1]), random.Random(0), []
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(200):
        count, pitch = rng.randint(1, 5), rng.uniform(300, 1500)
        beep = 0.4 * numpy.sin(2 * numpy.pi * pitch * numpy.arange(RATE // 8) / RATE)
        parts = [part for _ in range(count) for part in (numpy.zeros(rng.randint(RATE // 8, RATE // 3)), beep)]
        with wave.open(str(folder / f"{index}.wav"), "wb") as clip:
            clip.setparams((1, 2, RATE, 0, "NONE", ""))
            clip.writeframes((numpy.concatenate(parts) * 32767).astype("<i2").tobytes())
        turns = {"user": "<audio>How many beeps are there? Answer with a number.", "assistant": str(count)}
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        lines.append(json.dumps({"messages": messages, "audios": [f"{index}.wav"], "solution": str(count)}) + "\n")
    (folder / "beeps.jsonl").write_text("".join(lines))

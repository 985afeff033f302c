"""Run under torchrun: train on each command line in commands.pt, and save what this rank saw."""

import os

import torch

from tests.running import build, record

if __name__ == "__main__":
    results = [vars(record(build(words))) for words in torch.load("commands.pt")]
    torch.save(results, f"rank{os.environ['RANK']}.pt")
    torch.distributed.destroy_process_group()

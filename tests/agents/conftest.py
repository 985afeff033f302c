import functools

import pytest

from tests.agents.playing import talker


@pytest.fixture(scope="session")
def talking(tmp_path_factory):
    """The folder of a model that calls tools, by its chat template."""
    return functools.cache(lambda name="qwen2_5", **others: talker(tmp_path_factory.mktemp(name), name, **others))

import functools

import pytest

from tests import tiny_vision


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    @functools.cache
    def folder(family="qwen2_5_vl"):
        tiny_vision.save(family, path := tmp_path_factory.mktemp(family))
        return str(path)

    return folder


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("VIDEO_MIN_TOKEN_NUM", "2")
    return tiny_vision.write_rows(tmp_path / "data")

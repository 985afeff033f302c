import pytest

from tests import tiny_vision


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("VIDEO_MIN_TOKEN_NUM", "2")
    return tiny_vision.write_rows(tmp_path / "data")

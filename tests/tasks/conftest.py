import functools

import pytest

from tests.tasks.models import ENCODERS, save_encoder


@pytest.fixture(scope="session")
def any_folder(model_folder, tmp_path_factory):
    @functools.cache
    def folder(family):
        return save_encoder(family, tmp_path_factory.mktemp(family)) if family in ENCODERS else model_folder(family)

    return folder

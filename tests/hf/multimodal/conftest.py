import functools

import pytest
from helpers.multimodal import converted


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Gives the path of a family's text model, which lies alone with its projector. Tests must change neither."""
    return functools.cache(lambda name: converted(tmp_path_factory.mktemp(name), name, "--projector-format", "Q8_0"))

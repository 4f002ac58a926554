import pytest
from helpers.models import byte_level_tokenizer, tiny_file
from helpers.serving import serving


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    return tiny_file(tmp_path_factory.mktemp("model"), tokenizer=byte_level_tokenizer(), eos_token_id=0)


@pytest.fixture(scope="module")
def server(path):
    with serving(path, "--context", 128) as server:
        yield server

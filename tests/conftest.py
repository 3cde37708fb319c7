import os
from contextlib import ExitStack

import pytest

from tests.servers import HUB_MODEL, running_server
from tests.subscribers import Subscriber
from tokenization.base import TokenizerLoadError
from tokenization.loader import load_model
from tokenization.settings import TokenizerSettings


@pytest.fixture
def resources():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start(resources):
    """Starts servers that last for one test."""
    return lambda *flags, **options: resources.enter_context(running_server(*flags, **options))


@pytest.fixture
def subscribe(resources):
    return lambda *args, **options: resources.enter_context(Subscriber(*args, **options))


@pytest.fixture(scope="session")
def server():
    """A server with no delays, shared by the tests that leave nothing behind."""
    flags = "--model m --force-dummy-tokenizer --served-model-name a b --max-model-len 4096 --lora-modules lora=/x/lora"
    with running_server(f"{flags} --enable-kvcache --zmq-endpoint ''") as running:
        yield running


@pytest.fixture(scope="session")
def hub_model():
    """A real tokenizer and chat template. Loading them puts them in the cache, where servers find them."""
    try:
        return load_model(HUB_MODEL, TokenizerSettings(tokenizer=HUB_MODEL))
    except TokenizerLoadError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"the Hugging Face hub is unreachable: {error}")

import os
import tempfile
from pathlib import Path

import pytest
from fake_hub import FakeHub
from shell import Shell


def pytest_configure(config):
    if os.getpid() > 1000:
        pytest.exit("run these with `just test-python`, which contains the servers")
    # The stock client reads its settings when it is imported, so they are set before collection.
    config.home = tempfile.TemporaryDirectory()
    config.stock = Shell(Path(config.home.name))
    config.stock.evaluate("sbx local env")
    os.environ.clear()
    os.environ.update(config.stock.env)


def pytest_unconfigure(config):
    config.stock("sbx local stop")
    config.home.cleanup()


@pytest.fixture
def stock(pytestconfig):
    """The shell that has run `sbx local env`. This process has its variables."""
    yield pytestconfig.stock
    pytestconfig.stock("sbx kill --all -y")


@pytest.fixture
def sh(tmp_path):
    shell = Shell(tmp_path)
    yield shell
    shell("sbx local stop")


@pytest.fixture
def hub(sh):
    """Makes `sh` a user of `--backend hf`, with the fake as the Hub."""
    sh("sbx local env")
    with FakeHub(sh.backend()) as hub:
        sh.env |= {
            "SBX_BACKEND": "hf",
            "HF_ENDPOINT": hub.url,
            "HTTP_PROXY": hub.url,
            "HF_TOKEN": hub.token,
            "SBX_SERVER_URL": f"{hub.url}/lab/servers/resolve/main/sbx-server",
            "SBX_SERVER_SHA256": "ab" * 32,
        }
        yield hub

import pytest
from servers import Server

from streampack.storage.remote import addresses, requests


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """No proxy, no stored token and no cloud's metadata service may take part."""
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setattr(requests, "FIRST_WAIT", 0.002)
    addresses.TYPED.clear()


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site").mkdir()
    with Server(tmp_path / "site") as server:
        yield server


@pytest.fixture
def hub(site, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", site.url)
    monkeypatch.setenv("HF_ENDPOINT", site.url)
    return site

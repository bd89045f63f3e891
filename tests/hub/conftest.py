import os
import shutil
import socket
import threading

import huggingface_hub.hf_api
import pytest
import tiny_diffusion
from huggingface_hub import constants
from mock_hub import MockHub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Points this process and its children at an empty mock Hub, and refuses every other host."""
    server = MockHub()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    home = tmp_path / "hf_home"
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("HF_HUB_")]:
        monkeypatch.delenv(name)
    variables = {"HF_ENDPOINT": server.url, "HF_HOME": home, "HF_TOKEN": "hf_notARealToken", "HF_HUB_DISABLE_XET": 1}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    # The libraries read those variables when they were imported.
    settings = {
        "ENDPOINT": server.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", None)
    look_up = socket.getaddrinfo

    def only_the_mock(host, port, *args, **kwargs):
        assert (host, port) == server.server_address
        return look_up(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", only_the_mock)
    huggingface_hub.close_session()
    yield server
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()


@pytest.fixture
def folder(trained_folder, tmp_path):
    """A finished run that a test may change, without a card."""
    return shutil.copytree(trained_folder, tmp_path / "run", ignore=shutil.ignore_patterns("README.md"))


@pytest.fixture(params=["planner", "renderer", "masked"])
def any_model(request, model):
    return {"planner": model, "renderer": model.renderer, "masked": tiny_diffusion.masked_model()}[request.param]

import os

import pytest

pytest.importorskip("openai")
pytest.importorskip("uvicorn")


@pytest.fixture(autouse=True)
def _nothing_hosted(monkeypatch):
    """No client finds a key, an address or a proxy in the environment, and nothing is traced."""
    for name in [
        name for name in os.environ if name.startswith("OPENAI_") or name.lower().endswith("_proxy")
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")

import pytest

from tests.support.warm import install


@pytest.fixture(autouse=True)
def _an_installation_and_a_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    install("library")

import pytest


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty kernel cache, for what this process compiles."""
    monkeypatch.setenv("COVEY_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("COVEY_CACHE_PATH", raising=False)
    return tmp_path / "cache"

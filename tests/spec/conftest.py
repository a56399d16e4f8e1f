import pytest

from hybridstate.spec import graphs


@pytest.fixture
def captures(device, monkeypatch):
    """A list with an entry for each graph captured. On a CPU, a replay runs the frame again."""
    captured, record = [], graphs.GraphPool.record

    def counted(pool, call):
        captured.append(None)
        if device == "cuda":
            return record(pool, call)
        call()
        return call

    monkeypatch.setattr(graphs.GraphPool, "record", counted)
    if device == "cpu":
        monkeypatch.setattr(graphs, "has_graphs", lambda device: True)
        monkeypatch.setattr(graphs.GraphPool, "__init__", lambda pool, device: None)
    return captured

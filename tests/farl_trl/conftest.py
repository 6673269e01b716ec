import pytest

from tests.support.tiny import save_tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(autouse=True)
def telemetry(monkeypatch):
    """What TRL tried to send. Stock trainers must not reach the hub from a test either."""
    sent = []
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setattr("trl.trainer.base_trainer.send_telemetry", lambda **kw: sent.append(kw))
    return sent

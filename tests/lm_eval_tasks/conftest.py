import pytest

from tests.support.scripted import write_scripted_poison


@pytest.fixture(scope="session")
def scripted_poison(tmp_path_factory):
    return str(write_scripted_poison(tmp_path_factory.mktemp("scripted") / "poison"))

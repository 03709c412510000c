import pytest

from tests.parallel import worlds


@pytest.fixture(scope="package", autouse=True)
def close_worlds():
    yield
    worlds.close_all()

import pytest

from tests.support import nodes as lab


@pytest.fixture(scope="module")
def network():
    with lab.network(4) as made:
        yield made


@pytest.fixture
def nodes(network, jobs):
    network.mend()
    return lab.Nodes(network, jobs)

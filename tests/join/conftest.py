import pytest

from tests.support import nodes as lab
from tests.support.running import wait_for


@pytest.fixture(scope="module")
def network():
    with lab.network(4) as made:
        yield made


@pytest.fixture
def nodes(network, jobs):
    network.mend()
    yield lab.Nodes(network, jobs)
    wait_for(lambda: not network.parent.children(), 15)

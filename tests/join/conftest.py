import pytest

from tests.support import nodes as lab


@pytest.fixture
def nodes(network, jobs):
    network.mend()
    return lab.Nodes(network, jobs)

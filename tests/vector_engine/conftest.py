import pytest

import clusters
from cards import Card
from tfwire import ve


@pytest.fixture(scope="package")
def pair(tmp_path_factory):
    """A ps and a worker, each with a card of its own and a server. Their eager contexts stay local."""
    cards = [Card.build(tmp_path_factory.mktemp("card")) for _ in range(2)]
    with clusters.cluster("grpc+wire", [card.variables for card in cards], ps=1, worker=1) as tasks:
        clusters.on_all(tasks, ve.enable)
        clusters.on_all(tasks, clusters.serve)
        yield tasks, cards


@pytest.fixture
def worker(pair):
    (_, task), cards = pair
    for card in cards:
        card.journal()
    return task, cards[1]

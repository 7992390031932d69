import pytest


@pytest.fixture(scope="session")
def worlds(tmp_path_factory):
    """Process groups that the tests share, by size, and one of three hosts."""
    # The other tests need no PyTorch.
    from ranks import Ranks

    worlds = {size: Ranks(size, tmp_path_factory.mktemp("ranks")) for size in (1, 2, 3)}
    worlds["distant"] = Ranks(3, tmp_path_factory.mktemp("ranks"), are_apart=True)
    yield worlds
    for ranks in worlds.values():
        ranks.stop()


@pytest.fixture(params=[2, 3], ids="{}ranks".format)
def world(request, worlds):
    return worlds[request.param]

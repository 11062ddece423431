"""The `pool` fixture, and the skipping of GPU tests on a machine without a GPU."""

import ctypes
import functools
import os

import pytest

from harness.pool import Pool

_MAX_LIVE_POOLS = 2


@functools.cache
def _has_gpu():
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return not driver.cuInit(0) and not driver.cuDeviceGetCount(ctypes.byref(count)) and count.value


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu():
        if os.environ.get("HALFWIRE_REQUIRE_GPU") == "1":
            pytest.fail("no GPU was found, and HALFWIRE_REQUIRE_GPU=1", pytrace=False)
        pytest.skip("needs a GPU")


def pytest_collection_modifyitems(items):
    """Sorts the tests by world, so that each pool starts once. Tests without a pool run last."""

    def get_world(item):
        return item.callspec.params.get("pool", "~") if hasattr(item, "callspec") else "~"

    items.sort(key=get_world)


@pytest.fixture(scope="session")
def _pool_cache():
    """The live pools by world, from least to most recently used."""
    pools = {}
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.fixture
def pool(request, _pool_cache):
    """The `Pool` of the world that `harness.parametrize_worlds` selects."""
    world = request.param
    _pool_cache[world] = _pool_cache.pop(world, None) or Pool(world)
    if len(_pool_cache) > _MAX_LIVE_POOLS:
        _pool_cache.pop(next(iter(_pool_cache))).close()
    return _pool_cache[world]

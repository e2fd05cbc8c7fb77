import contextlib
import functools

import pytest

from .rogue import MAX_MEMORY, Victim


@pytest.fixture(scope="package")
def processes(server):
    """One process of each kind takes all the abuse, and so shows that none of it lasts."""
    with contextlib.ExitStack() as cleanup:
        yield functools.cache(
            lambda side, other: cleanup.enter_context(Victim(side, server.address, other))
        )


@pytest.fixture
def victims(processes):
    """Gives the victim for a side. Other limits of time last for this test."""
    with contextlib.ExitStack() as cleanup:

        def get(side, other_user=False, **seconds):
            victim = processes(side, other_user)
            if seconds:
                victim.tighten(MAX_MEMORY, **seconds)
                cleanup.callback(victim.tighten, MAX_MEMORY)
            return victim

        yield get


@pytest.fixture(params=["server", "client"])
def side(request):
    """Of the victim."""
    return request.param


@pytest.fixture
def victim(victims, side):
    return victims(side)

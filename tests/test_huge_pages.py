"""Shared memory is made of huge pages where it can be, and is as good where it cannot."""

import errno
import math
import mmap
import os
import re
from pathlib import Path

import numpy as np
import pytest
import tensorwire as tw
from tensorwire.transport.memory import huge, libc, memfd

from .harness import KiB, MiB, assert_same, echo, eventually, random_bytes, served


def in_huge_pages(array):
    """The bytes of the array's mapping that are."""
    for entry in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        start, end = (int(number, 16) for number in entry.split()[0].split("-"))
        if start <= array.ctypes.data < end:
            return int(re.search(r"ShmemPmdMapped:\s*(\d+)", entry)[1]) * KiB
    raise LookupError("it is not mapped")


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr(huge.HUGE_PAGES, "_resting_until", 0.0)
    monkeypatch.setattr(huge, "_SLOW", math.inf)


@pytest.fixture
def available():
    fd = memfd.create(8 * MiB)
    probe = np.frombuffer(buffer := libc.map_file(fd, 8 * MiB, mmap.MAP_SHARED), np.uint8)
    os.close(fd)
    try:
        probe[:] = 1
        libc.collapse(buffer, 0, 8 * MiB)
    except OSError as error:
        pytest.skip(f"this system gives no huge pages ({error})")
    if not huge._allowed():
        pytest.skip("huge pages are turned off")


def sent_from(client):
    [segment] = client._endpoint.ready_lane().session.outbound._segments.values()
    return np.frombuffer(segment.buffer, np.uint8)


def test_inputs_and_stored_values_get_them(server, key, available):
    with tw.connect(server.address, lane="shm") as client:
        echo(client, random_bytes(8 * MiB))
        assert in_huge_pages(sent_from(client))
        client.put(key, value := random_bytes(9 * MiB))
        assert_same(got := client.get(key), value)
        assert in_huge_pages(got)
        got[::1000] += 1
        assert_same(client.get(key), value)
        client.delete(key)


def test_making_them_leaves_the_neighbours_alone():
    sizes = [100 * KiB, 3 * MiB, MiB, 2 * MiB, 5 * MiB + 1, 70 * KiB, 4 * MiB]
    values = [np.full(size, fill, np.uint8) for fill, size in enumerate(sizes, 1)]
    with served("shm", store=["1GiB"]) as (_, client):
        for value in values:
            client.call("keep", {"value": value})
        assert_same(client.call("take_kept"), values)
        client.put("pieces", iter(enumerate(values)))
        assert_same(client.get("pieces"), dict(enumerate(values)))


def test_the_unused_end_of_one_is_given_back(monkeypatch):
    monkeypatch.setattr("tensorwire.transport.memory.arena.IDLE_PERIOD", 0.5)
    with served("shm") as (_, client):
        client.call("keep", {"value": (value := random_bytes(2 * MiB + 4096))})
        eventually(lambda: not libc.is_present(sent_from(client)[3 * MiB :][:4096]))
        assert_same(client.call("take_kept"), [value])


def test_a_loan_takes_memory_only_where_it_is_written(server):
    with tw.connect(server.address, lane="shm") as client:
        array = client.loan(64 * MiB, "uint8").array
        array[0] = 1
        assert not libc.is_present(array[32 * MiB :][:4096])


def test_a_kernel_that_refuses_them_is_not_asked_each_time(server, monkeypatch):
    asked = []

    def refuse(buffer, start, end):
        asked.append(start)
        raise OSError(errno.EINVAL, "madvise")

    monkeypatch.setattr(huge, "_allowed", lambda: True)
    monkeypatch.setattr(huge, "_REST", math.inf)
    monkeypatch.setattr(libc, "collapse", refuse)
    with tw.connect(server.address, lane="shm") as client:
        for size in (20 * MiB, 40 * MiB):
            assert_same(echo(client, value := random_bytes(size)), value)
    assert asked == [0]

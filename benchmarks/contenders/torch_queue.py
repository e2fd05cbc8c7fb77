"""`torch.multiprocessing` queues. The receiver of a CUDA tensor reads the sender's own memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.queues import Queue
from typing import Any

from torch import multiprocessing

from ..workloads import Handler, Workload
from . import Call

_TIMEOUT = 60


@contextmanager
def connect(address: str, workload: Workload) -> Iterator[Call]:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    requests, replies = context.Queue(), context.Queue()
    process = context.Process(target=_answer, args=(workload, requests, replies), daemon=True)
    process.start()

    def call(value: Any) -> Any:
        requests.put(value)
        return replies.get(timeout=_TIMEOUT)

    try:
        replies.get(timeout=_TIMEOUT)
        yield call
    finally:
        requests.put(None)
        process.join(10)
        process.kill()


def _answer(workload: Workload, requests: Queue, replies: Queue) -> None:
    handler = Handler(workload)
    replies.put("ready")
    while (value := requests.get()) is not None:
        reply = handler(value)
        del value  # PyTorch advises letting go of a shared tensor as soon as possible.
        replies.put(reply)

"""A steady load on replicas, and an account of what became of each call."""

import collections
import itertools
import json
import sys
import threading
from pathlib import Path

import numpy as np
import tensorwire as tw


class Load:
    """Its threads use `call` and `submit`, with small inputs and large."""

    threads = 4

    def __init__(self, client, journal):
        self._client, self._journal = client, Path(journal)
        self._numbers = itertools.count()
        self._done = threading.Event()
        self._answers, self._failures = [], []
        self._threads = [threading.Thread(target=self._run, args=[n]) for n in range(self.threads)]
        for thread in self._threads:
            thread.start()

    def _run(self, index):
        value = np.zeros(300_000 if index < 2 else 10, np.uint8)
        while not self._done.is_set() and (number := next(self._numbers)) < 500_000:
            value[-1] = mark = number % 200
            inputs = {"journal": str(self._journal), "number": number, "value": value}
            try:
                if index % 2:
                    future = self._client.submit("work", inputs, timeout=3)
                    value[-1] = 255
                    pid, last = future.result()
                else:
                    pid, last = self._client.call("work", inputs, timeout=3)
                assert last == mark
                self._answers.append(pid)
            except Exception as error:
                self._failures.append(repr(error))

    def next_pids(self, count=200):
        """Who answers the next calls."""
        start = len(self._answers)
        for _ in range(3000):
            if len(self._answers) >= start + count or self._done.wait(0.01):
                break
        return set(self._answers[start:])

    def take_failures(self):
        return [self._failures.pop() for _ in self._failures[:]]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._done.set()
        for thread in self._threads:
            thread.join()
        runs = collections.Counter(self._journal.read_text().split())
        assert max(runs.values()) == 1, "a call ran twice"


if __name__ == "__main__":
    journal, lane, *addresses = sys.argv[1:]
    with Load(tw.connect(addresses, lane=lane), journal) as load:
        while sys.stdin.readline() == "\n":
            print(json.dumps([list(load.next_pids()), load.take_failures()]), flush=True)
    print("each ran once")

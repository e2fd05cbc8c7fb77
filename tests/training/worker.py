"""An inference worker, which is slower than the trainer and loads only the newest weights."""

import functools

import numpy as np
import tensorwire as tw

from ..harness import eventually
from .common import KEY, Member, logits_of, make_model

_LAG = 2  # After each load, it stays busy until the trainer is this many steps ahead.


class Worker(Member):
    def __init__(self):
        super().__init__(seed=-1)
        self._model = make_model(self.model_name, seed=1)
        self._watch = None

    def _next_version(self):
        watch, self._watch = self._watch, None  # An interrupt may end it, and then it is dropped.
        watch = watch or self.next_client().watch(KEY)
        due = self.acknowledged()
        version = next(watch).version
        assert version >= due, f"the watch gave version {version}, after {due} was published"
        self._watch = watch
        return version

    def _load(self, version):
        """False if the store has let that version go meanwhile."""
        get = functools.partial(self.next_client().get, KEY, version=version, into=self._model)
        try:
            self.persist("get", get)
        except tw.NotFoundError:
            assert self.acknowledged() > version
            return False
        return True

    def run(self):
        print("ready", flush=True)
        version, logits = 0, logits_of(self._model)
        while version < self.steps:
            version = self.persist("watch", self._next_version)
            if not self._load(version):
                continue
            before, logits = logits, logits_of(self._model)
            assert np.array_equal(logits, self.recorded_logits(version)), f"at version {version}"
            assert not np.array_equal(logits, before), "training has changed nothing"
            ahead = min(version + _LAG, self.steps)
            eventually(lambda ahead=ahead: self.acknowledged() >= ahead, timeout=120)
        assert self._model.lm_head.weight is self._model.transformer.wte.weight
        self.report()


if __name__ == "__main__":
    Worker().run()

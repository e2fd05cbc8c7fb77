"""What the trainer and the worker share: the model, the records of the run, and Ctrl-C."""

import itertools
import json
import sys
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np
import tensorwire as tw
import torch
import transformers
from tensorwire.client.lanes import LANES

from ..soak.interrupts import Interrupts

KEY = "policy"
_TOKENS = torch.arange(1, 17).unsqueeze(0)


def make_model(name, seed):
    """A pretrained model, or for "tiny" a small GPT-2 with random weights."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(seed)
    if name != "tiny":
        return transformers.AutoModelForCausalLM.from_pretrained(name)
    sizes = {"vocab_size": 1000, "n_positions": 32, "n_embd": 128, "n_layer": 2, "n_head": 4}
    config = transformers.GPT2Config(bos_token_id=0, eos_token_id=0, **sizes)
    return transformers.GPT2LMHeadModel(config)


@torch.no_grad()
def logits_of(model):
    return model.eval()(_TOKENS).logits.numpy()


class Member:
    """One process of the job. It keeps its records in files, apart from the library under test."""

    def __init__(self, seed):
        address, folder, self.model_name, steps = sys.argv[1:5]
        self.folder, self.steps = Path(folder), int(steps)
        self.counts = Counter()
        self._random, self._interrupts = Random(seed), Interrupts()
        self._clients = itertools.cycle([tw.connect(address, lane=lane) for lane in LANES])
        torch.set_num_threads(1)  # The order of a sum, and so its last bit, depends on this.

    def next_client(self):
        return next(self._clients)

    def record_logits(self, step, logits):
        np.save(self.folder / f"{step}.npy", logits)

    def recorded_logits(self, step):
        return np.load(self.folder / f"{step}.npy")

    def acknowledge(self, step):
        (self.folder / f"{step}.published").touch()

    def acknowledged(self):
        """The last step whose put has returned, or 0."""
        return max((int(file.stem) for file in self.folder.glob("*.published")), default=0)

    def persist(self, name, attempt):
        """Repeat `attempt` until it outruns Ctrl-C, which is given more time with each try."""
        longest = 1e-3
        while True:
            try:
                with self._interrupts.once(self._random, longest):
                    result = attempt()
            except KeyboardInterrupt:
                self.counts[f"interrupted {name}"] += 1
                longest *= 1.5
            else:
                self.counts[name] += 1
                return result

    def report(self):
        print(json.dumps(self.counts), flush=True)

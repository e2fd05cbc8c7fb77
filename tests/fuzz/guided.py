"""One target under atheris, which ends the process when the time is up."""

import pickle
import re
import sys
from pathlib import Path

import atheris


def main(name, folder, seconds):
    from .mutation import Mutator
    from .oracle import MAX_CASE, Judge

    class Guided(Mutator):
        def change_bytes(self, data):
            if self.random.random() < 0.5:
                return super().change_bytes(data)
            return atheris.Mutate(data, len(data) + 16)  # It knows what the code compares with.

    judge = Judge(name)
    judge.warm_up()
    mutator = Guided(judge.seeds)
    (corpus := Path(folder, "corpus")).mkdir(parents=True)
    for number, case in enumerate(judge.seeds):
        (corpus / f"seed-{number}").write_bytes(pickle.dumps(case))

    def test(data):
        for kind, report in judge.faults(data).items() if data else ():
            file = Path(folder, "finding-" + re.sub(r"\W+", "-", kind))
            file.write_text(report, errors="backslashreplace")

    def mutate(data, limit, seed):
        mutator.random.seed(seed)
        mutant = pickle.dumps(mutator.mutate(pickle.loads(data) if data else []))
        return mutant if len(mutant) <= limit else data

    flags = f"max_total_time={seconds}", f"max_len={MAX_CASE}", "timeout=60", "rss_limit_mb=2048"
    flags += "reload=0", "report_slow_units=60", f"artifact_prefix={folder}/finding-"
    arguments = [name, *(f"-{flag}" for flag in flags), str(corpus)]
    atheris.Setup(arguments, test, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    with atheris.instrument_imports(include=["tensorwire"], exclude=["tensorwire.protos"]):
        main(*sys.argv[1:])

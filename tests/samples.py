"""The samples on a page of the manual, as one shell script.

They run in order, in one folder. Python samples with no shell sample between them are one program.
One whose first line is like `# app.py` is that file instead. Above a sample that cannot run
stands the line `<!-- not run: REASON -->`.
"""

import itertools
import re
import shlex
import sys
from typing import NamedTuple

_FENCE = re.compile(r"^(?:<!-- not run: (.+) -->\n+)?```(\w*)\n((?s:.*?))^```", re.M)
# These are not run, because they install packages or take minutes.
_CHORE = re.compile(r"(make|pip install|python -m) ")


class Sample(NamedTuple):
    why_not: str
    language: str
    text: str

    @property
    def commands(self):
        """Of a shell sample, without its comments and without the output of a transcript."""
        lines = self.text.replace("\\\n", "").splitlines()
        if self.language == "console":
            return [line[2:] for line in lines if line.startswith("$ ")]
        return [line for line in lines if self.language == "sh" and line[:1] not in ("", "#")]

    @property
    def chores(self):
        return [shlex.split(line, comments=True) for line in self.commands if _CHORE.match(line)]

    @property
    def file(self):
        return self.language == "python" and re.match(r"# (\w+\.py)\n", self.text)

    @property
    def runs(self):
        is_shell = self.commands and not self.chores
        return not self.why_not and (self.language == "python" or is_shell)


def samples_of(page):
    return [Sample(*groups) for groups in _FENCE.findall(page.read_text())]


def script_of(samples):
    def is_program(sample):
        return sample.language == "python" and not sample.file

    def write(name, text):
        return f"printf %s {shlex.quote(text)} >{name}"

    steps = []
    for program, group in itertools.groupby((s for s in samples if s.runs), is_program):
        if program:
            steps.append(write("sample.py", "\n".join(sample.text for sample in group)))
            steps.append(f"{shlex.quote(sys.executable)} sample.py")
            continue
        for sample in group:
            steps += [write(sample.file[1], sample.text)] if sample.file else sample.commands
    return "\n".join(steps)

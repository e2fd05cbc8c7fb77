"""The samples on every page of the manual run, and its names and links lead somewhere."""

import contextlib
import functools
import importlib.util
import os
import re
import signal
import subprocess
import tomllib

import pytest
import tensorwire as tw
import trustme
import yaml
from tensorwire.client.call import Options
from tensorwire.client.settings import ConnectOptions
from tensorwire.client.store import GetOptions
from tensorwire.server.method import MethodOptions
from tensorwire.server.settings import ServerOptions

from .cli.shell import COMMAND, own_port, succeeds
from .harness import ROOT
from .hosts import needs
from .interop.tools import tool
from .optional import require
from .samples import samples_of, script_of

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MANUAL = "".join(page.read_text() for page in PAGES)
SAMPLES = [sample for page in PAGES for sample in samples_of(page)]
# Ray must be started with care, so test_ray.py runs that page.
RUN_HERE = [page for page in PAGES if script_of(samples_of(page)) and page.name != "ray.md"]
# What a page takes to be there already.
GIVEN = {
    "wire-format.md": "tensorwire serve --address :7878 &\ntensorwire health :7878 --wait 60s\n"
}


def on_free_ports(text):
    with contextlib.ExitStack() as stack:
        free = functools.cache(lambda _: stack.enter_context(own_port()).rpartition(":")[2])
        return re.sub(r"\b(7878|8001|9090)\b", lambda port: free(port[0]), text)


@pytest.fixture
def folder(tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("localhost")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    issued.cert_chain_pems[0].write_to_path(tmp_path / "server.pem")
    issued.private_key_pem.write_to_path(tmp_path / "server.key")
    return tmp_path


@pytest.mark.parametrize("page", RUN_HERE, ids=lambda page: page.name)
def test_the_samples_run(page, folder):
    script, path = GIVEN.get(page.name, "") + script_of(samples_of(page)), [COMMAND.parent]
    for package in re.findall(r"import (torch|tritonclient)", script):
        require(package)
    if "grpcurl" in script:
        path.append(tool(".venv-grpcurl/bin/grpcurl").parent)
    env = {name: value for name, value in os.environ.items() if name != "TENSORWIRE_TOKEN"}
    env |= {"PATH": os.pathsep.join(map(str, [*path, env["PATH"]])), "GRPC_VERBOSITY": "ERROR"}
    ending = "trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT\n"
    command = ["bash", "-euo", "pipefail", "-c", ending + on_free_ports(script)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=env, start_new_session=True, **pipes) as shell:
        try:
            printed, errors = shell.communicate(timeout=170)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert (shell.returncode, errors) == (0, ""), printed + errors


def test_a_sample_that_is_not_run_is_still_well_formed():
    for sample in SAMPLES:
        if sample.language == "python":
            compile(sample.text, "sample", "exec")
        elif sample.language == "yaml":
            assert sample.why_not, sample.text
            assert all(isinstance(document, dict) for document in yaml.safe_load_all(sample.text))
        elif sample.language == "sh":
            subprocess.run(["bash", "-n"], input=sample.text, text=True, check=True)
            assert sample.why_not or len(sample.chores) in (0, len(sample.commands)), sample.text


def test_the_targets_extras_and_modules_of_the_chores_exist():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for program, *arguments in (chore for sample in SAMPLES for chore in sample.chores):
        if program == "make":
            assert {word for word in arguments if word[0] != "-" and "=" not in word} <= {*targets}
        elif program == "pip":
            extras = re.findall(r"\w+", arguments[1].removeprefix("."))
            assert set(extras) <= project["optional-dependencies"].keys()
        else:
            assert importlib.util.find_spec(arguments[1])


@needs("nginx")
def test_nginx_takes_its_sample(tmp_path):
    (sample,) = (sample.text for sample in SAMPLES if sample.language == "nginx")
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    folders = "".join(f"{kind}_temp_path {tmp_path};" for kind in kinds)
    server = on_free_ports(sample).replace("listen ", "listen 127.0.0.1:")
    (config := tmp_path / "nginx.conf").write_text(
        f"pid {tmp_path}/pid; events {{}} http {{ access_log off; {folders} {server} }}"
    )
    subprocess.run(["nginx", "-tq", "-e", "stderr", "-c", config], check=True)


def test_the_flags_are_those_of_the_command():
    commands = re.findall(r"^  (\w+)  ", succeeds("--help").partition("Commands:")[2], re.M)
    flags = {name: set(re.findall(r"--[\w-]*\w\b", succeeds(name, "--help"))) for name in commands}
    page = (ROOT / "docs/command-line.md").read_text()
    assert set(re.findall(r"(?<![\w-])--\w[\w-]*", page)) == set().union(*flags.values())
    manifests = "".join(sample.text for sample in SAMPLES if sample.language == "yaml")
    assert set(re.findall(r"--\w[\w-]*", manifests)) <= flags["serve"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}) |" not in readme] == []


def test_the_reference_has_every_public_name():
    names = {*tw.__all__, *tw.aio.__all__}
    for options in (Options, ConnectOptions, GetOptions, MethodOptions, ServerOptions):
        names |= options.__optional_keys__
    for kind in (tw.Server, tw.Client, tw.Context, tw.Duplex, tw.Loan, tw.Slot, tw.Tensor):
        names |= {name for name in dir(kind) if not name.startswith("_")}
    names -= {"peek", "end"}  # Of a loan, for the library itself.
    reference = (ROOT / "docs/api.md").read_text()
    assert sorted(name for name in names if not re.search(rf"[`. (]{name}[`(=.]", reference)) == []


def test_every_name_that_the_manual_uses_exists():
    for name in set(re.findall(r"\btw\.(?!ray\b)([\w.]*\w)", MANUAL)):
        assert functools.reduce(getattr, name.split("."), tw) is not None

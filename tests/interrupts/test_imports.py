"""Ctrl-C inside Python's import machinery can leave a module's lock held against other threads."""

import pytest

from ..harness import run_script
from ..optional import require

_SCRIPT = """
    import threading
    {setup}
    store, imported = tw.Store(), []
    sys.addaudithook(
        lambda event, details: event == "exec"
        and details[0].co_name == "<module>"
        and threading.current_thread() is threading.main_thread()
        and imported.append(details[0].co_filename)
    )
    store.put("key", value)
    store.get("key", into=into)
    print(*imported)
"""


@pytest.mark.parametrize(
    ("package", "setup"),
    [
        ("numpy", "value = into = np.ones(2)"),
        ("torch", "import torch; into = torch.nn.RNN(2, 2).bfloat16(); value = into.state_dict()"),
    ],
)
def test_a_first_use_imports_nothing_on_the_main_thread(package, setup):
    require(package)
    assert run_script(_SCRIPT.format(setup=setup)) == ""

"""Real signals, whose handlers raise or make calls of their own."""

import pytest

from ..harness import run_script

_PRELUDE = """
    import random, signal, threading
    from tests.harness import descriptors, eventually, memory
    from tests.interrupts import operations

    client = tw.connect(sys.argv[1], lane=sys.argv[2])
    ledger, random = operations.Ledger(sys.argv[3]), random.Random(0)
"""


@pytest.mark.parametrize("kind", ["KeyboardInterrupt", "TimeoutError"])
def test_signals_at_random_cost_only_their_own_calls(server, lane, key, kind):
    """Another thread shares the client meanwhile, and none of its calls may fail."""
    script = """
    kind, armed, raised, caught = getattr(__builtins__, sys.argv[4]), False, 0, 0

    def interrupt(*_):
        global raised
        if armed:
            raised += 1
            raise kind

    def bystander():
        own = operations.Ledger(ledger.key + " too")
        while not done.wait(0.002):
            operations.call(client, own)
            own.check()

    done, other = threading.Event(), threading.Thread(target=bystander)
    other.start()
    signal.signal(signal.SIGALRM, interrupt)
    chosen = [each for each in operations.BLOCKING if each is not operations.cancel]
    for operation in chosen:
        operation(client, ledger)
    fds = descriptors(os.getpid())
    while caught < 400:
        operation = random.choice(chosen)
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-3))
            for _ in range(3):
                operation(client, ledger)
            armed = False
        except kind:
            armed = False
            caught += 1
        ledger.check()
        operations.call(client, ledger)
    done.set()
    other.join()
    client.delete(ledger.key)
    client.close()
    eventually(lambda: descriptors(os.getpid()) <= fds)
    print(raised - caught)
    """
    assert run_script(_PRELUDE + script, server.address, lane, key, kind) == "0"


def test_a_handler_that_makes_a_call_succeeds_or_is_refused(server, lane, key):
    script = """
    own, outcomes, busy = operations.Ledger(ledger.key), [], False

    def make_a_call(*_):
        try:
            operations.call(client, own)
            outcomes.append("worked")
        except tw.UnsupportedError as error:
            assert "signal handler" in str(error)
            outcomes.append("refused")
        if len(outcomes) < 500:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, 1e-3))

    signal.signal(signal.SIGALRM, make_a_call)
    make_a_call()
    while len(outcomes) < 500:
        operations.call(client, ledger)
        operations.duplex(client, ledger)
        ledger.check()
    own.check()
    print(outcomes.count("worked") > 250)
    """
    assert run_script(_PRELUDE + script, server.address, lane, key) == "True"


@pytest.mark.parametrize("closed", ["client", "stream"])
def test_a_handler_may_close_what_its_thread_is_waiting_on(server, lane, key, closed):
    script = """
    stream = client.duplex("totals")
    signal.signal(signal.SIGALRM, lambda *_: globals()[sys.argv[4]].close())
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        stream.recv()
    except tw.CancelledError:
        print("cancelled")
    """
    assert run_script(_PRELUDE + script, server.address, lane, key, closed) == "cancelled"

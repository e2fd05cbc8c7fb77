"""What an interrupted step has made is given back, though nothing ever uses it."""

import tensorwire as tw
from tensorwire.transport.memory.transfers import Transfer

from ..harness import run_script


def test_a_segment_that_was_made_for_an_interrupted_loan_is_dropped(server):
    script = """
        from tensorwire.transport.memory import arena
        from tests.harness import eventually, segments

        def grow_and_interrupt(*arguments):
            shielded(*arguments)
            raise KeyboardInterrupt

        client = tw.connect(sys.argv[1], lane="shm")
        shielded, arena.shielded, arena.IDLE_PERIOD = arena.shielded, grow_and_interrupt, 0.5
        try:
            client.loan(1 << 20, "uint8")
        except KeyboardInterrupt:
            print(segments(os.getpid()) > 0)
        eventually(lambda: not segments(os.getpid()))
    """
    assert run_script(script, server.address) == "True"


def test_the_transfer_of_an_interrupted_call_is_cut_off_after_its_link_has_closed(server):
    """It is found only later, as one that has stalled."""
    with tw.connect(server.address, lane="tcp") as client:
        link = client._endpoint.ready_lane().take_idle()
    transfer = Transfer(None, 1, link.position, link.abort)
    try:
        transfer.cut("it has stalled")
    finally:
        transfer.end()
    assert link.sock.fileno() < 0

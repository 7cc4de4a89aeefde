"""One of the ranks that `Engine` has started. Its main thread steps, and rank 0 has a thread for each call."""

import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from tpinfer import cancellation, log
from tpinfer.engine.calling.settings import parse_call_options
from tpinfer.engine.calling.wire import Callbacks, CallMessage, Wire
from tpinfer.errors import TpinferError, explained, reading

if TYPE_CHECKING:
    from torch import Tensor

    from tpinfer.engine.calling.local_ranks import LocalRanks

#: How often a rank checks that the program is still there.
PARENT_CHECK_SECONDS = 0.2


def main(to_program: Wire, program: int) -> NoReturn:
    threading.Thread(target=_end_with, args=(program,), daemon=True).start()
    settings, log.verbose = to_program.receive()

    # These take seconds to import, during which the program may already be killed.
    from tpinfer.distributed import watchdog
    from tpinfer.engine.calling.local_ranks import LocalRanks, load_client

    watchdog.before_exit.append(lambda message: to_program.send(TpinferError(message)))
    try:
        client = load_client(settings)

        def take_calls() -> None:
            if client.world.rank == 0:
                threading.Thread(target=_accept_calls, args=(to_program, LocalRanks(client)), daemon=True).start()
            to_program.send(None)

        client.serve(on_start=take_calls)
    except Exception as error:
        if log.verbose:
            traceback.print_exc()
        to_program.send(explained(error))
        threading.Event().wait()  # for the program to end all the ranks, so that none reports this one's leaving
    os._exit(1)


def _end_with(program: int) -> NoReturn:
    """Exit when the program has gone. The kernel's own signal for that would come when the starting thread ended."""
    while os.getppid() == program:
        time.sleep(PARENT_CHECK_SECONDS)
    os._exit(1)


def _accept_calls(to_program: Wire, ranks: "LocalRanks") -> None:
    while True:
        content, descriptors, _, _ = socket.recv_fds(to_program.socket, 1, 2)
        if not content:
            return
        wires = [Wire(socket.socket(fileno=descriptor)) for descriptor in descriptors]
        if len(wires) == 2:  # with too many files open, fewer arrive, and the program sees them close
            threading.Thread(target=_answer_call, args=(ranks, *wires), daemon=True).start()


def _answer_call(ranks: "LocalRanks", replies: Wire, callbacks: Wire) -> None:
    """Send each reply, and then None or the call's error."""
    has_hung_up = threading.Event()

    def watch_for_hang_up() -> None:
        with suppress(OSError):
            replies.receive()
        has_hung_up.set()

    with closing(replies), closing(callbacks), suppress(OSError), cancellation.cancelled_by(has_hung_up.is_set):
        try:
            with reading("The call"):
                call: CallMessage = replies.receive()
            threading.Thread(target=watch_for_hang_up, daemon=True).start()
            for reply in _replies(ranks, call, Callbacks(callbacks)):
                replies.send(reply)
            replies.send(None)
        except Exception as error:
            replies.send(explained(error))


def _replies(ranks: "LocalRanks", call: CallMessage, callbacks: Callbacks) -> Iterable[Any]:
    if call.method == "tokenizer":
        return [ranks.tokenizer]
    os.chdir(call.folder)

    def conversation(index: int) -> Any:
        with reading("The conversation"):
            return callbacks.call(0, index)

    processors = [partial(_process, callbacks, 1 + number) for number in range(call.num_processors)]
    options = call.options | {"logits_processors": processors}
    if call.method == "stream":
        return ranks.stream(conversation(0), options)
    if call.method == "score":
        return ranks.score(conversation(0), conversation(1), options)
    if call.method == "find":
        return ranks.find(*map(conversation, range(3)))
    if call.method == "timeline":
        return [ranks.timeline(*map(conversation, range(3)))]
    return ranks.answer_each(call.num_conversations, conversation, parse_call_options(options))


def _process(callbacks: Callbacks, index: int, input_ids: "Tensor", scores: "Tensor") -> Any:
    """Run one of the program's logits processors. It gets copies on the CPU, since the program has no GPU."""
    return callbacks.call(index, input_ids.cpu(), scores.to("cpu", copy=True))


if __name__ == "__main__":
    main(Wire(socket.socket(fileno=int(sys.argv[1]))), program=int(sys.argv[2]))

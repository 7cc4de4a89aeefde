"""Whether the GPU is getting through the collectives that it has been given."""

import threading

import torch

TICK = 0.5


class DeviceQueue:
    """On CUDA a collective returns at once, and the host blocks later, in whichever call next needs a result.

    So the host's own state says nothing of a hang. An event follows each collective, and a thread waits for the latest.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.latest: torch.cuda.Event | None = None
        #: Whether the thread is waiting for the GPU, and how many of its waits have ended.
        self.waiting, self.finished = False, 0
        self.closed = threading.Event()
        threading.Thread(target=self._follow, daemon=True).start()

    def mark(self) -> None:
        """Call after queueing a collective, or a graph that holds some."""
        if not torch.cuda.is_current_stream_capturing():
            event = torch.cuda.Event(blocking=True)  # so that waiting for it sleeps, and does not spin
            event.record()
            self.latest = event

    def close(self) -> None:
        self.closed.set()

    def _follow(self) -> None:
        torch.cuda.set_device(self.device)  # a new thread would otherwise make a context on GPU 0
        passed = None
        while not self.closed.wait(TICK):
            event = self.latest
            if event is None or event is passed:
                continue
            self.waiting = True
            try:
                event.synchronize()
            except RuntimeError:
                return  # the GPU has failed, which the main thread's next call to it reports
            finally:
                self.waiting = False
            self.finished += 1
            passed = event

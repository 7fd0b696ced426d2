"""What Ctrl-C, SIGTERM and SIGHUP do during a run."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def _on_stop_signals(handler: Callable[..., None] | signal.Handlers) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # A signal that is ignored, as under nohup, stays so.
    stops = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) != signal.SIG_IGN]
    previous = {each: signal.signal(each, handler) for each in (signal.SIGINT, *stops)}
    try:
        yield
    finally:
        for each, old in previous.items():
            signal.signal(each, old)


def interruptible() -> contextlib.AbstractContextManager[None]:
    """Treat a scheduler's SIGTERM and a closed terminal as Ctrl-C."""
    return _on_stop_signals(signal.default_int_handler)


def uninterrupted() -> contextlib.AbstractContextManager[None]:
    """A second Ctrl-C must not cost the report."""
    return _on_stop_signals(signal.SIG_IGN)

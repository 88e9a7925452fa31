"""Ctrl-C for a call of a pool."""

import os
import signal
import sys
import threading

import pytest
from harness.ordering import wait_until

from covey._pool.supervision import Errand


def interrupt(pool, source, folder):
    """Runs source, and presses Ctrl-C once each rank has made a file in the folder. It returns the exception."""
    main = threading.main_thread().ident

    def press():
        wait_until(lambda: len(os.listdir(folder)) == pool.size, seconds=60)
        [path.unlink() for path in folder.iterdir()]
        wait_until(lambda: sys._current_frames()[main].f_code is Errand.wait.__code__)  # the ranks can be ahead of it
        signal.pthread_kill(main, signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        pool.run(source)
    return caught.value

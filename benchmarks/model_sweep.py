"""Run a command of moespec, and print its time and the peak memory of all its processes together."""

import contextlib
import resource
import sys
import time

import psutil

_POLL_SECONDS = 0.05


def main() -> int:
    started, peak = time.monotonic(), 0
    command = psutil.Popen([sys.executable, "-m", "moespec", *sys.argv[1:]])
    while command.poll() is None:
        with contextlib.suppress(psutil.Error):
            peak = max(
                peak, sum(each.memory_info().rss for each in (command, *command.children(recursive=True)))
            )
        time.sleep(_POLL_SECONDS)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    wall, processor = time.monotonic() - started, used.ru_utime + used.ru_stime
    print(f"wall {wall:.0f} s, processor {processor:.0f} s, peak memory {peak / 1e9:.1f} GB")
    return int(command.returncode)


if __name__ == "__main__":
    sys.exit(main())

"""math-verify in a process of its own, which this file is the program of.

The library's own time limit is a signal. That fails on Windows and in threads, and cannot end one long multiplication.
"""

import atexit
import json
import subprocess
import sys
from threading import Lock, Timer

SECONDS = 10


class EquivalenceChecker:
    """Starts its process when it is first needed, and again after a comparison that had to be ended."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = Lock()
        atexit.register(self._stop)

    def __call__(self, right: str, given: str, seconds: float = SECONDS) -> bool:
        """Whether two texts hold the same mathematics. False if that is not settled in time."""
        with self._lock:
            process = self._process or self._start()
            timer, reply = Timer(seconds, process.kill), ""
            timer.start()
            try:
                reply = self._ask(process, right, given)
            finally:
                timer.cancel()
                if not reply:
                    self._stop()
            return reply == "True"

    def _start(self) -> subprocess.Popen[str]:
        pipes = subprocess.PIPE
        # Run by its path, so that it imports neither this package nor torch.
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", __file__], stdin=pipes, stdout=pipes, text=True
        )
        # This also keeps the imports out of the first comparison's time.
        if self._ask(process, r"$\frac{1}{2}$", "$0.5$") != "True":
            self._stop()
            raise OSError('math-verify does not run here. In the clone of vdlm_hf, run: pip install ".[eval]"')
        return process

    @staticmethod
    def _ask(process: subprocess.Popen[str], *texts: str) -> str:
        assert process.stdin and process.stdout
        print(json.dumps(texts), file=process.stdin, flush=True)
        return process.stdout.readline().strip()

    def _stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None


if __name__ == "__main__":
    import logging

    from math_verify import parse, verify

    # It warns that its own time limit is off.
    logging.disable(logging.WARNING)
    for line in sys.stdin:
        expected, found = (parse(text, parsing_timeout=None) for text in json.loads(line))
        print(verify(expected, found, timeout_seconds=None), flush=True)

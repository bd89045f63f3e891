"""Run generated code in a subprocess with limits. This contains accidents; it is no defence against an attack."""

import math
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

# Not 0, so that a program which exits before its tests does not pass.
PASSED = 73
RUNNER = f"""
import os, resource, runpy, sys
seconds, size = map(int, sys.argv[1:])
for kind, limit in (("CPU", seconds), ("AS", size), ("FSIZE", 2**24), ("CORE", 0)):
    resource.setrlimit(getattr(resource, "RLIMIT_" + kind), (limit, limit))
runpy.run_path("program.py")
os._exit({PASSED})
"""


def runs_to_the_end(program: str, seconds: float, megabytes: int) -> bool:
    command = [sys.executable, "-I", "-S", "-c", RUNNER, str(int(seconds) + 1), str(megabytes * 2**20)]
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "program.py").write_text(program, encoding="utf-8", errors="replace")
        nowhere = subprocess.DEVNULL
        process = subprocess.Popen(
            command, cwd=folder, env={}, stdin=nowhere, stdout=nowhere, stderr=nowhere, start_new_session=True
        )
        try:
            return process.wait(seconds) == PASSED
        except subprocess.TimeoutExpired:
            return False
        finally:
            # The whole group, in case the program started others. macOS refuses to signal one that has ended.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def require_working_limits(seconds: float, megabytes: int) -> None:
    """Otherwise every program would fail, and that would pass for a score."""
    if not hasattr(os, "killpg"):
        raise ValueError("Windows cannot limit generated code. Score this task on Linux, for instance under WSL.")
    if (
        not 0 < seconds < math.inf
        or megabytes <= 0
        or not runs_to_the_end("import collections, math, re, typing", seconds, megabytes)
    ):
        raise ValueError("Python cannot run within these limits. Raise --code_seconds or --code_megabytes, on Linux.")

"""Compare LaTeX with math-verify in a worker process, since SymPy can hang beyond interruption.

The worker runs this file as a script. Unlike `multiprocessing`, that works from daemon processes
and never imports the user's script again.
"""

import json
import logging
import os
import signal
import sys
from contextlib import redirect_stdout, suppress
from functools import cache
from subprocess import PIPE, Popen
from threading import Lock

# CPU time, so that a busy machine changes no verdict.
CPU_SECONDS = 5


def same_mathematics(first: str, second: str) -> bool:
    """False also where either cannot be parsed, or the comparison runs out of time."""
    lock, idle = _worker_slot(os.getpid())
    with lock:
        # Out of its slot while busy, so that an interrupted call leaves no reply for the next.
        worker = idle.pop() if idle else None
        if worker is None or worker.poll() is not None:
            command = [sys.executable, "-P", "-Wignore", __file__, str(CPU_SECONDS)]
            worker = Popen(command, stdin=PIPE, stdout=PIPE, text=True, start_new_session=True)
        assert worker.stdout
        print(json.dumps([first, second]), file=worker.stdin, flush=True)
        if verdict := worker.stdout.readline():
            idle.append(worker)
            return verdict == "True\n"
        worker.communicate()
    if worker.returncode != -signal.SIGPROF:
        raise ChildProcessError(f"math-verify's process ended with status {worker.returncode}.")
    return False


@cache
def _worker_slot(pid: int) -> tuple[Lock, list[Popen[str]]]:
    """One for each process, since a fork must share neither its parent's pipes nor its lock."""
    return Lock(), []


def _serve(cpu_seconds: float) -> None:
    from latex2sympy2_extended.latex2sympy2 import (
        ConversionConfig,
        NormalizationConfig,
        latex2sympy,
    )
    from math_verify import verify

    repairs = NormalizationConfig(basic_latex=False, malformed_operators=True, boxed="none")
    keep_case = ConversionConfig(lowercase_symbols=False)
    logging.disable()
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # Its signal ends the process.
        is_same = False
        with suppress(Exception), redirect_stdout(None):
            # Not math-verify's `parse`, which falls back on a part of what it cannot read whole.
            one, other = (
                latex2sympy(each, normalization_config=repairs, conversion_config=keep_case)
                for each in json.loads(line)
            )
            is_same = verify(
                one, other, numeric_precision=99, allow_set_relation_comp=True, timeout_seconds=None
            )
            # It takes any two numbers below its precision as equal.
            if is_same and all(getattr(each, "is_number", False) for each in (one, other)):
                is_same = (one - other).doit().is_zero is not False
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(is_same, flush=True)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))

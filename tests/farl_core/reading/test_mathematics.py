"""The worker process, from each place that a reward or an audit may call it."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from farl_core.reading._mathematics import same_mathematics

# No `__main__` guard, so a worker that imported it again would print twice.
SCRIPT = """
import multiprocessing, signal
from farl_core.reading import _mathematics

same = _mathematics.same_mathematics
_mathematics.CPU_SECONDS = 2
print(same("1+x", "x+1"), flush=True)
fork = multiprocessing.get_context("fork").Process(
    target=lambda: print(same("2^3", "8"), same("9^{9^{9^{9}}}", "7"), flush=True), daemon=True
)
fork.start()
fork.join()
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.3)
try:
    same("9^{9^{9^{9}}}", "7")
except KeyboardInterrupt:
    print(same("2x", "x+x"))
"""


def test_the_worker_survives_a_fork_a_timeout_and_an_interrupt(tmp_path):
    (script := tmp_path / "unguarded.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert (done.stdout.split(), done.stderr) == (["True", "True", "False", "True"], "")


def test_each_thread_gets_its_own_verdict():
    with ThreadPoolExecutor(8) as threads:
        verdicts = threads.map(lambda n: same_mathematics(f"{n}+1", str(n + n % 2)), range(40))
    assert list(verdicts) == [False, True] * 20

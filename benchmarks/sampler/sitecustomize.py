"""With this folder on PYTHONPATH, each forked worker appends where its CPU time went to a file in $SAMPLES."""

import collections
import json
import os
import signal
import time

INTERVAL = 0.01  # seconds of CPU time
PER_WRITE = 10  # samples; a worker is killed without notice


def start():
    spent, last, taken = collections.Counter(), time.process_time(), 0
    file = os.open(f"{os.environ['SAMPLES']}/{os.getpid()}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def sample(number, frame):
        # Python runs this after a long native call has returned, so the weight is the time since the last sample.
        nonlocal last, taken
        stack = []
        while frame:
            if (module := str(frame.f_globals.get("__name__"))).startswith("conformance."):
                stack.append(f"{module.removeprefix('conformance.')}:{frame.f_code.co_name}")
            frame = frame.f_back
        spent[" ".join(stack)] += time.process_time() - last
        if (taken := taken + 1) % PER_WRITE == 0:
            os.write(file, json.dumps(spent).encode() + b"\n")
            spent.clear()
        last = time.process_time()

    signal.signal(signal.SIGPROF, sample)
    signal.siginterrupt(signal.SIGPROF, False)
    signal.setitimer(signal.ITIMER_PROF, INTERVAL, INTERVAL)


os.register_at_fork(after_in_child=start)

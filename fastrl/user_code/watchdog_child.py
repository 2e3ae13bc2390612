"""The watchdog's own process. It is run by path, and imports nothing of fastrl.

Each line of its standard input is a heartbeat, the beginning of a call, or the end of one.
"""

import contextlib
import json
import os
import select
import signal
import sys
import time
from typing import NamedTuple

TICK_SECONDS = 0.05
IDLE_PATIENCE_SECONDS = 60.0  # when no call's thread is computing, the lock may be held for a good reason


class Call(NamedTuple):
    what: str
    seconds: float | None
    deadline: float | None
    thread: int
    request: int | None


def watch(parent: int, signals: int, patience: float) -> tuple[Call, str] | None:
    """The call that has frozen the parent and what it has outlasted, or None when the parent has ended."""
    calls: dict[int, Call] = {}
    unread, terminated = b"", False
    silence = 0.0  # counted in ticks, so that Ctrl-Z or a sleeping laptop adds nothing
    spent: dict[int, float] = {}
    poll = select.poll()
    poll.register(0, select.POLLIN)
    poll.register(signals, select.POLLIN)
    while os.getppid() == parent:
        time.sleep(TICK_SECONDS)  # messages gather meanwhile, and so do not each wake this process
        ready = dict(poll.poll(0 if calls else 1000))
        if signals in ready:
            terminated |= signal.SIGTERM in os.read(signals, 4096)
        if 0 in ready:
            if not (chunk := os.read(0, 1 << 20)):
                break
            *lines, unread = (unread + chunk).split(b"\n")
            for number, *call in filter(None, map(json.loads, lines)):
                if call:
                    calls[number] = Call(*call)
                else:
                    calls.pop(number, None)
            silence = 0.0
            continue
        late = [call for call in calls.values() if call.deadline and call.deadline < time.monotonic()]
        if not (late or (terminated and calls)):
            continue
        if not silence:
            spent = {call.thread: _cpu_seconds(parent, call.thread) for call in calls.values()}
        silence += TICK_SECONDS
        if silence >= patience:
            busy = {thread: _cpu_seconds(parent, thread) - before for thread, before in spent.items()}
            culprit = max([*late, *calls.values()], key=lambda call: busy[call.thread])
            computing = busy[culprit.thread] > patience / 20 or sys.platform != "linux"
            if (computing or silence >= IDLE_PATIENCE_SECONDS) and (terminated or culprit in late):
                return culprit, f"its limit of {culprit.seconds:g} s" if culprit in late else "SIGTERM"
    return None


def _cpu_seconds(process: int, thread: int) -> float:
    try:
        with open(f"/proc/{process}/task/{thread}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except OSError:
        return 0.0
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def main(
    parent: int, signals: int, show_stack: int, patience: float, advice: str, verdict: int | None
) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # these are sent to a whole job
        signal.signal(number, signal.SIG_IGN)
    if not (found := watch(parent, signals, patience)):
        return
    call, outlasted = found
    with contextlib.suppress(OSError):
        if verdict is not None and call.request is not None:
            os.write(verdict, b"%d" % call.request)
    with contextlib.suppress(OSError):  # the terminal may be gone
        message = f"\nfastrl: {call.what} holds Python's interpreter lock past {outlasted}. {advice}"
        print(message, file=sys.stderr, flush=True)
        if show_stack:
            os.kill(call.thread, show_stack)
            time.sleep(0.2)
    if os.getppid() == parent:
        os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))

"""Child processes that log to a file and never outlive the tests, free ports, and waiting."""

import atexit
import contextlib
import fcntl
import itertools
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from bed.cache import CACHE

T = TypeVar("T")
HOST = "127.0.0.1"
# Below the ports that the system gives to outgoing connections, one of which could take a server's while it starts.
PORTS, PORT_BLOCK = range(20_000, 32_000), 1000


def _own_ports() -> Iterator[int]:
    """The ports of a block that no other test process holds."""
    CACHE.mkdir(parents=True, exist_ok=True)
    for first in PORTS[::PORT_BLOCK]:
        with open(CACHE / f"ports-{first}.lock", "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield from itertools.cycle(range(first, first + PORT_BLOCK))
    raise RuntimeError("other test runs hold all ports")


_ports = _own_ports()


def free_port() -> int:
    for port in itertools.islice(_ports, PORT_BLOCK):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port))
            return port
    raise RuntimeError("no port is free")


def listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def wait_until(condition: Callable[[], T | None], what: str, timeout: float = 120, pause: float = 0.2) -> T:
    """Returns the condition's first true value. The timeout only guards against a hang."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout:.0f} s for {what}")
        time.sleep(pause)
    return value


@contextlib.contextmanager
def repeating(action: Callable[[], None], pause: float) -> Iterator[None]:
    """A thread calls `action` after each pause, until the block ends."""
    ended = threading.Event()

    def run() -> None:
        while not ended.wait(pause):
            action()

    thread = threading.Thread(target=run)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


class Process:
    """A running program with both of its outputs in `log`. `env` adds to the environment."""

    def __init__(
        self, command: Iterable[object], log: Path, env: Mapping[str, str] | None = None, **popen: Any
    ) -> None:
        self.command = [str(word) for word in command]
        self.log = log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as file:
            options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, **popen}
            self.popen = subprocess.Popen(
                self.command, env={**os.environ, **(env or {})}, start_new_session=True, **options
            )
        atexit.register(self.kill)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def running(self) -> bool:
        return self.popen.poll() is None

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def wait_until(self, condition: Callable[[], T | None], what: str, timeout: float = 120) -> T:
        """Like `wait_until`, but fails at once if the process ends, and shows its log."""

        def checked() -> T | None:
            ended = not self.running()
            value = condition()
            if ended and not value:
                raise RuntimeError(f"exited with {self.popen.returncode} before {what}{self._tail()}")
            return value

        try:
            return wait_until(checked, what, timeout)
        except TimeoutError as error:
            raise TimeoutError(f"{error}{self._tail()}") from None

    def wait_for_port(self, port: int, timeout: float = 180) -> None:
        self.wait_until(lambda: listening(port), f"listening on port {port}", timeout)

    def wait(self, timeout: float = 300) -> int:
        """Returns the exit status, which is negative after a fatal signal."""
        try:
            return self.popen.wait(timeout)
        except subprocess.TimeoutExpired:
            self.kill()
            raise TimeoutError(f"still running after {timeout:.0f} s{self._tail()}") from None

    def stop(self, sent: signal.Signals = signal.SIGTERM, timeout: float = 120) -> int:
        """Asks the process to end, and returns its exit status."""
        self.popen.send_signal(sent)
        return self.wait(timeout)

    def kill(self) -> None:
        """Sends SIGKILL to the process and its children."""
        if self.running():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.popen.pid, signal.SIGKILL)
            self.popen.wait()
        atexit.unregister(self.kill)

    def _tail(self) -> str:
        return f"; {self.log} ends:\n{self.output()[-3000:]}"

"""What a running process uses, from Linux's /proc."""

import contextlib
import os
import re
import time
from pathlib import Path

from bed.process import Process

MIB = 2**20


def peak_bytes(process: Process) -> int:
    """The most resident memory so far. The figure that wait4 gives would include that of the process that forked."""
    found = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{process.popen.pid}/status").read_text())
    if not found:
        raise ProcessLookupError(f"{process.command[0]} has ended")
    return int(found[1]) * 1024


def cpu_seconds(process: Process) -> float:
    """User and system time so far, of all threads."""
    fields = Path(f"/proc/{process.popen.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_bytes_at_exit(process: Process) -> int:
    """Waits for the process to end well, and returns its peak."""
    peak = 0
    while process.running():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            peak = max(peak, peak_bytes(process))
        time.sleep(0.02)
    assert process.wait() == 0, process.output()
    return peak


def open_bytes(process: Process, directory: Path) -> int:
    """The size of the files below `directory` that the process has open, those without a name included."""
    total = 0
    for descriptor in Path(f"/proc/{process.popen.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if Path(os.readlink(descriptor)).is_relative_to(directory.resolve()):
                total += descriptor.stat().st_size
    return total

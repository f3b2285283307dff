"""Two ways to take a directory's free space from a running worker, and to give it back."""

import errno
import functools
import os
import resource
import shutil
import subprocess
from pathlib import Path

from bed.process import Process

NAMESPACE = ["unshare", "--user", "--map-root-user", "--mount"]


@functools.cache
def can_mount() -> bool:
    command = [*NAMESPACE, "mount", "-t", "tmpfs", "tmpfs", str(Path(__file__).parent)]
    has_tools = shutil.which("unshare") and shutil.which("nsenter")
    return bool(has_tools) and subprocess.run(command, capture_output=True).returncode == 0


class SmallDisk:
    """A tmpfs on `directory` that only commands which start with `prefix` see."""

    cause = os.strerror(errno.ENOSPC)

    def __init__(self, directory: Path) -> None:
        directory.mkdir()
        script = 'mount -t tmpfs -o size=64m tmpfs "$0" && echo mounted && exec sleep 3600'
        self._holder = Process([*NAMESPACE, "sh", "-c", script, directory], directory.with_suffix(".log"))
        self._holder.wait_until(lambda: "mounted" in self._holder.output(), "the mount")
        pid = self._holder.popen.pid
        self.prefix = ["nsenter", f"--target={pid}", "--user", "--mount", "--preserve-credentials"]
        self._directory, self._inside = directory, Path(f"/proc/{pid}/root{directory}")

    def fill(self, _worker: Process, _file_bytes: int) -> None:
        with (self._inside / "ballast").open("ab", buffering=0) as ballast:
            try:
                while True:
                    ballast.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def free(self, _worker: Process) -> None:
        (self._inside / "ballast").unlink()

    def close(self) -> None:
        """Leaves the files where readers outside the namespace find them."""
        with self._holder:
            shutil.copytree(self._inside, self._directory, dirs_exist_ok=True)


class FileSizeLimit:
    """Needs no mount. Writes fail past `file_bytes` of any file, which a test sets below the size of those it means."""

    cause = os.strerror(errno.EFBIG)

    def __init__(self, _directory: Path) -> None:
        self.prefix = ["sh", "-c", 'trap "" XFSZ; exec "$@"', "sh"]
        self._limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(self, worker: Process, file_bytes: int) -> None:
        resource.prlimit(worker.popen.pid, resource.RLIMIT_FSIZE, (file_bytes, self._limits[1]))

    def free(self, worker: Process) -> None:
        resource.prlimit(worker.popen.pid, resource.RLIMIT_FSIZE, self._limits)

    def close(self) -> None:
        pass

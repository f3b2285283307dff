"""The cache outside the checkout, and the system packages that cannot go into it."""

import contextlib
import fcntl
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "frazil"
quick = False


def refuse_if_quick(what: str) -> None:
    """Holds the quick tier to its promise, also on a machine that has everything."""
    if quick:
        raise RuntimeError(f"tests/run --quick has only Python, and this test needs {what}; mark it `not_quick`")


@contextlib.contextmanager
def locked(name: str) -> Iterator[Path]:
    """Yields a directory of the cache, which no other test run fills meanwhile."""
    refuse_if_quick(name)
    directory = CACHE / name
    directory.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield directory


def install_package(package: str) -> None:
    """Installs a Debian package where that is allowed, and otherwise fails with its name."""
    script = 'source tests/env.sh && install_packages "$1"'
    with locked("packages"):
        done = subprocess.run(["bash", "-c", script, "bash", package], cwd=CHECKOUT, capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(done.stderr)


def program(name: str, package: str) -> str:
    """The path of a program, after installing its package if it is missing."""
    refuse_if_quick(name)
    if not shutil.which(name):
        install_package(package)
    if path := shutil.which(name):
        return path
    raise RuntimeError(f"{name} is not on PATH, although {package} is installed")

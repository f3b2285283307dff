"""Programs from conda-forge and npm, installed into the cache on first use."""

import shutil
import subprocess
from pathlib import Path

from bed.cache import CACHE, locked, program


def conda(package: str, version: str) -> Path:
    """The prefix that holds the package and what it depends on."""
    with locked(f"{package}-{version}") as directory:
        prefix = directory / "prefix"
        if not (directory / "installed").exists():
            micromamba = shutil.which("micromamba")
            if not micromamba:
                raise RuntimeError(f"Please put micromamba on PATH: it installs {package} {version} from conda-forge.")
            shutil.rmtree(prefix, ignore_errors=True)
            places = ["--root-prefix", CACHE / "mamba", "--prefix", prefix]
            channel = ["--override-channels", "--channel", "conda-forge"]
            _install(directory, micromamba, "create", "--yes", "--quiet", *places, *channel, f"{package}={version}")
        return prefix


def npm(package: str, version: str) -> Path:
    """The directory that holds the package's commands."""
    with locked(f"{package}-{version}") as directory:
        if not (directory / "installed").exists():
            options = ["--prefix", directory, "--ignore-scripts", "--no-audit", "--no-fund"]
            _install(directory, program("npm", "npm"), "install", *options, f"{package}@{version}")
        return directory / "node_modules" / ".bin"


def _install(directory: Path, *command: object) -> None:
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(f"{command[0]} failed:\n{(done.stdout + done.stderr)[-3000:]}")
    (directory / "installed").touch()

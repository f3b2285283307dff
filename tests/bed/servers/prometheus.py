"""Prometheus and promtool, from Debian's packages."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlencode

from bed.cache import install_package, locked
from bed.process import HOST, Process, free_port
from bed.servers.web import Request, forward


def program(name: str) -> Path:
    """The packages are only unpacked, since installing them would start a Prometheus server."""
    if path := shutil.which(name):
        return Path(path)
    with locked("promtool") as directory:
        if not (directory / "usr/bin" / name).exists():
            if not _has_package("prometheus"):
                install_package("dpkg")  # Which fetches apt's lists.
            subprocess.run(
                ["apt-get", "download", name if _has_package(name) else "prometheus"], cwd=directory, check=True
            )
            for package in directory.glob("*.deb"):
                subprocess.run(["dpkg-deb", "--extract", package, directory], check=True)
        return directory / "usr/bin" / name


def _has_package(name: str) -> bool:
    return b"Version:" in subprocess.run(["apt-cache", "show", name], capture_output=True).stdout


class Prometheus:
    """Scrapes one `host:port`, and evaluates `rules`, every second."""

    def __init__(self, directory: Path, target: str, rules: list[dict[str, Any]]) -> None:
        directory.mkdir()
        settings = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{"job_name": "frazil", "static_configs": [{"targets": [target]}]}],
        }
        (directory / "prometheus.yaml").write_text(json.dumps(settings))
        (directory / "rules.yaml").write_text(json.dumps({"groups": [{"name": "frazil", "rules": rules}]}))
        port = free_port()
        flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address={HOST}:{port}"]
        self.process = Process([program("prometheus"), *flags], directory / "prometheus.log", cwd=directory)
        self._ask = forward(f"http://{HOST}:{port}")
        self.process.wait_until(lambda: "Server is ready" in self.process.output(), "Prometheus's start")
        self.process.wait_until(lambda: self.query("up == 1"), "the first scrape")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()

    def query(self, expression: str) -> list[dict[str, str]]:
        """The labels of each series in the answer."""
        response = self._ask(Request("GET", f"/api/v1/query?{urlencode({'query': expression})}", {}, b""))
        assert response.status == 200, response.body
        return [series["metric"] for series in response.json()["data"]["result"]]

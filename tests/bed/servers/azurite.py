"""Azurite, Microsoft's emulator of Azure Blob Storage."""

import base64
import datetime
import secrets
from pathlib import Path
from typing import Any, Self

from azure.storage.blob import ContainerClient, generate_container_sas
from pyiceberg.io.pyarrow import PyArrowFileIO

from bed import install
from bed.process import HOST, Process, free_port

VERSION = "3.35.0"  # The last one that runs on Node.js 20.
ACCOUNT = "frazilbed"
CONTAINER = "lake"


class Azurite:
    """One container, in memory."""

    def __init__(self, directory: Path) -> None:
        port = free_port()
        self.key = base64.b64encode(secrets.token_bytes(32)).decode()
        self.url = f"http://{HOST}:{port}/{ACCOUNT}"
        command = [install.npm("azurite", VERSION) / "azurite-blob", "--blobHost", HOST, "--blobPort", port]
        command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
        accounts = {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{self.key}"}
        self.process = Process(command, directory / "azurite.log", accounts, cwd=directory)
        self.process.wait_for_port(port)
        self.container = ContainerClient(self.url, CONTAINER, {"account_name": ACCOUNT, "account_key": self.key})
        self.container.create_container()
        self._authority = f"{HOST}:{port}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()

    def location(self, name: str) -> str:
        return f"abfss://{CONTAINER}@{ACCOUNT}.dfs.core.windows.net/{name}"

    def sas_token(self) -> str:
        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(days=1)
        return generate_container_sas(ACCOUNT, CONTAINER, self.key, permission="racwdl", expiry=expiry)

    def reader_properties(self) -> dict[str, str]:
        """For PyIceberg, which then reads through Arrow."""
        properties = {"py-io-impl": f"{__name__}.ContainerIO"}
        for api in ("blob", "dfs"):
            properties |= {f"adls.{api}-storage-authority": self._authority, f"adls.{api}-storage-scheme": "http"}
        return properties | {"adls.account-name": ACCOUNT, "adls.account-key": self.key}


class ContainerIO(PyArrowFileIO):
    """PyIceberg gives Arrow all of `container@host` as the container's name."""

    @staticmethod
    def parse_location(location: str, *more: Any) -> tuple[str, str, str]:
        return PyArrowFileIO.parse_location(location.replace(f"@{ACCOUNT}.dfs.core.windows.net", ""), *more)

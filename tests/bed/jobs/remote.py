"""A sink whose files are on the S3 server."""

import pyarrow as pa
from pyiceberg.catalog import Catalog
from pyiceberg.table import Table

from bed import readers
from bed.frazil import Frazil
from bed.jobs.sink import ITEMS, Sink
from bed.servers.s3 import BUCKET, S3


class RemoteSink(Sink):
    """`catalog` is PyIceberg's own way to the tables. Without one, they are in the embedded catalog."""

    def __init__(self, frazil: Frazil, s3: S3, catalog: Catalog | None = None) -> None:
        super().__init__(frazil)
        self.s3, self.catalog = s3, catalog

    def locations(self) -> dict[str, str]:
        if not self.catalog:
            return super().locations()
        names = [name for space in self.catalog.list_namespaces() for name in self.catalog.list_tables(space)]
        return {".".join(name): self.catalog.load_table(name).metadata_location for name in names}

    def table(self, name: str = ITEMS) -> Table:
        if self.catalog:
            return self.catalog.load_table(name)
        return readers.load(self.locations()[name], self.s3.properties())

    def arrow(self, name: str = ITEMS, snapshot: int | None = None) -> pa.Table:
        return self.s3.read(self.table(name), snapshot)

    def stored(self, location: str) -> set[str]:
        """The locations of all objects below one."""
        prefix = location.removeprefix(f"s3://{BUCKET}/") + "/"
        pages = self.s3.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return {f"s3://{BUCKET}/{entry['Key']}" for page in pages for entry in page.get("Contents", [])}

    def assert_every_file_exists(self) -> None:
        """Covers every snapshot of every table, the internal ones too."""
        for name in self.locations():
            table = self.table(name)
            stored = self.stored(table.location())
            lists = {snapshot.manifest_list for snapshot in table.snapshots()}
            assert not lists - stored, f"{name} has lost manifest lists"
            manifests = {m.manifest_path: m for snapshot in table.snapshots() for m in snapshot.manifests(table.io)}
            assert not manifests.keys() - stored, f"{name} has lost manifests"
            files = {
                entry.data_file.file_path for m in manifests.values() for entry in m.fetch_manifest_entry(table.io)
            }
            assert not files - stored, f"{name} has lost data or delete files"

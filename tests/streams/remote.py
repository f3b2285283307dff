"""A sink whose files are on the S3 server."""

from bed import readers
from bed.services.s3 import BUCKET
from streams.sink import ITEMS, Sink


class RemoteSink(Sink):
    """`catalog` is PyIceberg's own way to the tables. Without one, they are in the embedded catalog."""

    def __init__(self, frazil, s3, catalog=None):
        super().__init__(frazil, None)
        self.s3, self.catalog = s3, catalog

    def locations(self):
        if not self.catalog:
            return super().locations()
        names = [name for space in self.catalog.list_namespaces() for name in self.catalog.list_tables(space)]
        return {".".join(name): self.catalog.load_table(name).metadata_location for name in names}

    def table(self, name=ITEMS):
        if self.catalog:
            return self.catalog.load_table(name)
        return readers.load(self.locations()[name], self.s3.properties())

    def arrow(self, name=ITEMS, snapshot=None):
        table = self.table(name)
        if table.properties.get("frazil.deletes") != "equality":
            return table.scan(snapshot_id=snapshot).to_arrow()
        # PyIceberg refuses equality deletes.
        with readers.connect_duckdb("httpfs") as duckdb:
            secret = "TYPE s3, KEY_ID ?, SECRET ?, ENDPOINT ?, URL_STYLE 'path', USE_SSL false"
            keys = self.s3.keys
            duckdb.execute(f"CREATE SECRET ({secret})", [keys.key_id, keys.secret, self.s3.url.partition("//")[2]])
            option = f", snapshot_from_id = {snapshot}" if snapshot else ""
            return duckdb.execute(f"FROM iceberg_scan(?{option})", [table.metadata_location]).to_arrow_table()

    def stored(self, location):
        """The locations of all objects below one."""
        prefix = location.removeprefix(f"s3://{BUCKET}/") + "/"
        pages = self.s3.client.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=prefix)
        return {f"s3://{BUCKET}/{entry['Key']}" for page in pages for entry in page.get("Contents", [])}

    def assert_every_file_exists(self):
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

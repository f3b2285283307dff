"""Trino's connector for Delta Lake."""

import pyarrow as pa

from bed.readers.trino import Trino


class DeltaTrino(Trino):
    """One node with only that connector, which is shown tables by their locations."""

    PLUGIN = "delta-lake"
    CATALOG = "connector.name=delta_lake\nhive.metastore=file\ndelta.register-table-procedure.enabled=true\n"

    def read(self, location: str, schema: pa.Schema) -> pa.Table:
        self._tables += 1
        name = f"t{self._tables}"
        self.query(f"CALL lake.system.register_table('bed', '{name}', '{location}')")
        return pa.Table.from_pylist(self.query(f"SELECT * FROM lake.bed.{name}")).cast(schema)

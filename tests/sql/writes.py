"""Series of writes for Spark, each with deletes, renames and partitions. `{}` stands for the table."""

COLUMNS = """(id bigint, ts int, v string, point struct<x: int, y: string>, seen timestamp, price decimal(9, 2),
    tags array<string>, counts map<string, int>, day date, part string)"""


def rows(first, end, ts=5, v="v"):
    return f"""SELECT id, {ts}, concat('{v}', id), named_struct('x', int(id), 'y', 'y'),
        timestamp_seconds(id * id * 300000000), cast(id / 4 AS decimal(9, 2)), array('a', 'b'),
        map('k', int(id)), date_from_unix_date(int(id)), concat('p ', id % 3) FROM range({first}, {end})"""


INSERT, DELETE = f"INSERT INTO {{}} {rows(0, 30)}", "DELETE FROM {} WHERE id IN (3, 4, 5)"
RENAMES = [
    INSERT,
    "ALTER TABLE {} DROP COLUMNS (tags, counts)",
    DELETE,
    "ALTER TABLE {} RENAME COLUMN v TO renamed",
    "ALTER TABLE {} RENAME COLUMN point.y TO z",
    "UPDATE {} SET renamed = 'changed', part = NULL WHERE id IN (6, 7)",
    "ALTER TABLE {} RENAME COLUMN part TO place",
    "ALTER TABLE {} DROP COLUMN seen",
    "ALTER TABLE {} ADD COLUMN seen int",
    "INSERT INTO {} (id, place, renamed, seen) VALUES (99, 'p 1', 'last', 7)",
]

_ICEBERG = "USING iceberg PARTITIONED BY (part) TBLPROPERTIES ({}, {{}})".format(
    ", ".join(f"'write.{command}.mode' = 'merge-on-read'" for command in ("delete", "update", "merge"))
)
ICEBERG = {
    "positions": (_ICEBERG.format("'format-version' = 2"), RENAMES),
    "vectors": (_ICEBERG.format("'format-version' = 3"), RENAMES),
    "orc": (_ICEBERG.format("'write.format.default' = 'orc'"), RENAMES),
}

_DELTA = """USING delta PARTITIONED BY ({})
    TBLPROPERTIES ('delta.enableDeletionVectors' = 'true', 'delta.checkpointInterval' = '3',
        'delta.enableChangeDataFeed' = 'true'{})"""
DELTA = {
    "mapped": (_DELTA.format("part", ", 'delta.columnMapping.mode' = 'name'"), RENAMES),
    "plain": (
        _DELTA.format("part", ""),
        [
            INSERT,
            DELETE,
            "ALTER TABLE {} ADD COLUMN added string",
            "UPDATE {} SET added = 'new' WHERE id IN (6, 7)",
            "RESTORE TABLE {} TO VERSION AS OF 3",
            "DELETE FROM {} WHERE part = 'p 1'",
        ],
    ),
}

HUDI_SESSION = [
    "SET hoodie.datasource.write.schema.allow.auto.evolution.column.drop = true",
    "SET hoodie.spark.sql.insert.into.operation = upsert",
    "SET hoodie.clean.automatic = false",
    "SET hoodie.compact.inline = false",
    "SET hoodie.compact.inline.max.delta.commits = 1",
    # Renames need it, and a MERGE that writes only some columns is refused with it.
    "SET hoodie.schema.on.read.enable = false",
]
_HUDI = """USING hudi PARTITIONED BY (part)
    TBLPROPERTIES (primaryKey = 'id', preCombineField = 'ts', hoodie.metadata.enable = 'false', {})"""
_UPSERTS = [
    INSERT,
    "UPDATE {} SET v = 'changed', ts = 7 WHERE id IN (6, 7)",
    DELETE,
    # Older than rows 6 and 7, newer than row 8, and after the delete of row 5.
    f"INSERT INTO {{}} {rows(5, 9, ts=6, v='late')}",
    """MERGE INTO {} t USING (SELECT id, 8 AS ts, concat('p ', id % 3) AS part FROM range(8, 11)) s ON t.id = s.id
        WHEN MATCHED THEN UPDATE SET t.id = s.id, t.v = 'merged', t.ts = s.ts""",
]
_RENAME = [
    "SET hoodie.schema.on.read.enable = true",
    "UPDATE {} SET v = 'before' WHERE id = 11",
    "ALTER TABLE {} RENAME COLUMN v TO renamed",
    "ALTER TABLE {} ADD COLUMNS (added int)",
    "UPDATE {} SET renamed = 'again', added = 1 WHERE id IN (9, 12)",
]
_COMPACT = "CALL run_compaction(op => 'run', table => '{}', options => 'hoodie.compact.inline.max.delta.commits=1')"
_DROP = "ALTER TABLE {} DROP PARTITION (part = 'p 2')"
_VERSION_6 = "hoodie.write.table.version = '6', hoodie.logfile.data.block.format = 'parquet'"
HUDI = {
    "cow": (_HUDI.format("type = 'cow'"), [*_UPSERTS, *_RENAME, _DROP]),
    "mor": (_HUDI.format("type = 'mor'"), [*_UPSERTS, _COMPACT, *_RENAME, _DROP, _COMPACT]),
    "mor_6": (_HUDI.format(f"type = 'mor', {_VERSION_6}"), [*_UPSERTS, _DROP]),
}

from bed.fixtures import glue, glue_server, no_cloud, rest, s3, spark  # noqa: F401

from bed.fixtures import no_cloud, spark  # noqa: F401

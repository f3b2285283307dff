from bed.fixtures import s3  # noqa: F401

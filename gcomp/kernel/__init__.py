"""The block-level IR that schedules build and backends print."""

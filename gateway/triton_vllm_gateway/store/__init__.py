"""The gateway's database. Each module here is SQL: functions that take a connection."""

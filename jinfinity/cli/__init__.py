"""The `jinfinity` command."""

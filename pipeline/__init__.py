"""The command line: commands, tables and `init`."""

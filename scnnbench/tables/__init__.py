"""The table type, its columns and its output formats."""

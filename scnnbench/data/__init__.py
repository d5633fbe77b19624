"""Finding, downloading and reading datasets."""

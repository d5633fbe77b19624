"""The built-in datasets: their registry, discovery and download."""

"""The runtimes that execute a model, one package each, and their worker processes."""

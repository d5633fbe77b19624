"""The job protocol (`base`), its implementations, and the batches that executors run."""

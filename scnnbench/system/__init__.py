"""Files, digests, and the machine's hardware and process settings."""

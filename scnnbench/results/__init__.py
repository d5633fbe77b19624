"""Record types, their store, redaction and versioned keys."""

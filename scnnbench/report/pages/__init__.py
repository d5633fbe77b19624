"""One module per page. Its builder returns a Page, or None if no record applies."""

"""One request, from its name to its last token."""

"""Lists a user's labelled captures, from a directory or a manifest."""

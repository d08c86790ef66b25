"""Sets a model's threshold on a site's own captures."""

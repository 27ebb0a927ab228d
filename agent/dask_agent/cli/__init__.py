"""Command lines in, exit statuses out."""

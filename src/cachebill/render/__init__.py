"""Results as text, JSON, CSV, Markdown and HTML. Formatting only."""

"""Exact and estimated token counts, and text out of documents."""

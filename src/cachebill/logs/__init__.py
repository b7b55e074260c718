"""One module per log format, and the finding, opening and de-duplicating of logs."""

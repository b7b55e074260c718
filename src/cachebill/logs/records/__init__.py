"""What loggers and spreadsheets have in common: flat records whose fields go by many names."""

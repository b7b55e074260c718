"""The use cases, one module each. The command line, the pages and the library all call these."""

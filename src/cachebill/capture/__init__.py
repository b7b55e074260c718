"""The recorder and the pytest fixture."""

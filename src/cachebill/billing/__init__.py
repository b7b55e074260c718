"""Usage and a rate card in, dollars out."""

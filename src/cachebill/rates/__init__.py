"""Rate cards and cache rules: genai-prices, our dated rules, and the user's rate file."""

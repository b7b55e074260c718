"""A model of each provider's prompt cache. It predicts token counts, never dollars.

    linking             adds each call's cache scope and predecessor to the `calls` table
      response_chains     joins `previous_response_id` chains into whole prompts
      usage_chains        links the calls with usage alone that need no choice, with column expressions
      usage_inference     links the rest, choosing among `tail_candidates`, and infers entries with `scope_state`
      subsets             extracts some linked calls as a table of their own
    scenario            replays linked calls, as sent or under one of the `policies`
      cache_requests      turns calls into requests, from a `radix_tree` or from bodies and their `token_offsets`
      transforms          resizes the requests and adds pings
      simulator           answers the requests
      columnar            does the same three steps in Polars, for a large radix tree
    predictions         the result of a replay, with its `accuracy` and its `open_questions`

What differs between caching mechanisms is in `rates.cache_models`.
"""

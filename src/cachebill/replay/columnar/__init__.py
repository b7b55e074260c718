"""The replay of a large radix tree in Polars. It gives the same counts as the sequential simulator.

requests   the requests of a policy and their points, as `cache_requests` and the resizing `transforms` build them
pings      the pings of a policy, merged into the requests in time order
simulator  answers the requests, a batch at a time
"""

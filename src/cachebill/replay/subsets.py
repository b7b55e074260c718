"""Some linked calls as a table of their own, so that a replay of them takes no time in proportion to the whole log."""

from array import array
from dataclasses import replace

import polars as pl

from cachebill.billing.rating import RatedCalls
from cachebill.core.calls import to_array
from cachebill.core.record_ids import compact_records
from cachebill.replay.linking import LinkedCalls
from cachebill.replay.scope_state import InferredTree

_SIZE_ARRAYS = "prompt_tokens", "last_breakpoint_tokens", "long_breakpoint_tokens", "extra_shared_tokens"


def extract_calls(calls: LinkedCalls, call_indexes: pl.Series) -> tuple[LinkedCalls, pl.Series]:
    """Return a table of `call_indexes` and their predecessors, and the index of each of `call_indexes` in it.

    The calls keep the links, the entries and the `conversation_id` that they have in `calls`, so a replay of them gives
    the same counts in either table.
    """
    predecessors = calls.frame["predecessor_index"].gather(call_indexes).drop_nulls()
    kept = pl.concat([call_indexes, predecessors]).unique().sort()
    subset = RatedCalls.select_calls(calls, kept)
    assert isinstance(subset, LinkedCalls)
    rows, endpoints = compact_records(subset.frame, "endpoint_id", calls.endpoints)
    rows, rate_periods = compact_records(rows, "rate_period_id", calls.rate_periods)
    tree = _extract_tree(calls.inferred_tree, to_array(kept))
    if long_ttl_ids := calls.inferred_tree.long_ttl_endpoint_ids:
        endpoint_ids = enumerate(subset.frame["endpoint_id"].unique().sort())
        tree.long_ttl_endpoint_ids = {new_id for new_id, old_id in endpoint_ids if old_id in long_ttl_ids}
    subset = replace(subset, frame=rows, endpoints=endpoints, rate_periods=rate_periods, inferred_tree=tree)
    predecessor = pl.col("predecessor_index")
    new_predecessor = pl.when(predecessor.is_in(kept.implode())).then(pl.lit(kept).search_sorted(predecessor))
    subset = subset.with_columns(subset.select_rate_card(), predecessor_index=new_predecessor)
    return subset, kept.search_sorted(call_indexes).alias("call_index")


def _extract_tree(tree: InferredTree, call_indexes: array[int]) -> InferredTree:
    """Return the paths of `call_indexes` in `tree`. An entry at which other calls diverged stays a branch."""
    subtree, parents, new_ids = InferredTree(0), tree.parents, {0: 0}
    for entry in map(tree.leaf_entries.__getitem__, call_indexes):
        while entry not in new_ids:
            new_ids[entry], entry = len(new_ids), parents[entry]
    subtree.parents = array("I", [new_ids[parents[entry]] for entry in new_ids])
    subtree.token_offsets = array("i", map(tree.token_offsets.__getitem__, new_ids))
    subtree.leaf_entries = array("i", [new_ids[tree.leaf_entries[index]] for index in call_indexes])
    subtree.branch_entries = array("i", [new_ids[tree.branch_entries[index]] for index in call_indexes])
    for name in _SIZE_ARRAYS:
        setattr(subtree, name, array("i", map(getattr(tree, name).__getitem__, call_indexes)))
    subtree.fork_entries = set(tree.branch_flags.gather(list(new_ids)).arg_true())
    subtree.lookup_only_entries = {new_ids[entry] for entry in new_ids.keys() & tree.lookup_only_entries}
    for new_index, index in enumerate(call_indexes):
        if index in tree.preexisting_tokens:
            subtree.preexisting_tokens[new_index] = tree.preexisting_tokens[index]
        if index in tree.burst_durations:
            subtree.burst_durations[new_index] = tree.burst_durations[index]
    return subtree

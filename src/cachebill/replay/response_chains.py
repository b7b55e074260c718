"""Joining `previous_response_id` chains into whole prompts."""

import dataclasses
from itertools import count, pairwise
from typing import NamedTuple

import polars as pl
from msgspec.structs import replace

from cachebill.core.calls import CallTable
from cachebill.core.json_paths import NO_JSON_PATHS
from cachebill.core.prompt import Block, NodeBreakpoint, Prompt
from cachebill.core.tree import ROOT, PrefixTree


class _StoredResponse(NamedTuple):
    """A call that a later request names in `previous_response_id`."""

    prompt: Prompt
    static_prefix: Prompt
    response: Block


def join_response_chains[Table: CallTable](calls: Table) -> Table:
    """Return `calls` with whole prompts. A call that continues a response which is not in the log gets no prompt."""
    continued_ids = {prompt.previous_response_id for prompt in calls.prompts} - {0}
    if not continued_ids:
        return calls
    tree, prompts = calls.tree.create_overlay(), list(calls.prompt_column)
    stored_responses: dict[int, _StoredResponse] = {}
    rows = zip(count(), calls.prompt_column, calls.get_column("response_id"), calls.get_column("output"))
    for index, prompt, response_id, output_tokens in rows:
        if not prompt:
            continue
        static_prefix = _get_static_prefix(tree, prompt)
        if prompt.previous_response_id:
            stored = stored_responses.get(prompt.previous_response_id)
            prompts[index] = stored and _join_prompt(tree, prompt, static_prefix, stored)
        if (whole_prompt := prompts[index]) and response_id in continued_ids:
            response = Block(response_id, response_id, response_id, "other", "assistant", True, output_tokens)
            stored_responses[response_id] = _StoredResponse(whole_prompt, static_prefix, response)
    next_id = count().__next__
    prompt_ids = pl.Series([next_id() if prompt else None for prompt in prompts], dtype=pl.UInt32)
    frame = calls.frame.with_columns(prompt_id=prompt_ids)
    return dataclasses.replace(calls, frame=frame, prompts=list(filter(None, prompts)), tree=tree)


def _join_prompt(tree: PrefixTree, prompt: Prompt, static_prefix: Prompt, stored: _StoredResponse) -> Prompt:
    """Return the static prefix of `prompt`, then the stored input and response, then its own input."""
    joined = replace(static_prefix, previous_response_id=0)
    stored_prefix = stored.static_prefix
    if (static_prefix.leaf, static_prefix.json_paths_id) == (stored_prefix.leaf, stored_prefix.json_paths_id):
        input_breakpoints = (
            breakpoint for breakpoint in stored.prompt.breakpoints if breakpoint.node > static_prefix.leaf
        )
        breakpoints = (*joined.breakpoints, *input_breakpoints)
        joined = replace(
            joined, leaf=stored.prompt.leaf, json_paths_id=stored.prompt.json_paths_id, breakpoints=breakpoints
        )
    else:
        joined = _append_input(tree, joined, stored.prompt, stored_prefix.leaf)
    joined = _append_block(tree, joined, stored.response, "previous_response_id")
    return _append_input(tree, joined, prompt, static_prefix.leaf)


def _get_static_prefix(tree: PrefixTree, prompt: Prompt) -> Prompt:
    """Return `prompt` up to its input. Tools, settings and instructions are sent again with each request."""
    leaf, json_paths_id = prompt.leaf, prompt.json_paths_id
    ends = [
        *zip(tree.iter_ancestors(leaf), tree.json_paths.iter_reversed(json_paths_id), strict=True),
        (ROOT, (NO_JSON_PATHS, "")),
    ]
    for (_, (_, json_path)), (parent, (parent_paths_id, _)) in pairwise(ends):
        if json_path.startswith("input"):
            leaf, json_paths_id = parent, parent_paths_id
    breakpoints = tuple(breakpoint for breakpoint in prompt.breakpoints if breakpoint.node <= leaf)
    return replace(prompt, leaf=leaf, json_paths_id=json_paths_id, breakpoints=breakpoints)


def _append_input(tree: PrefixTree, target: Prompt, source: Prompt, static_prefix_end: int) -> Prompt:
    """Return `target` followed by the blocks and breakpoints of `source` that come after `static_prefix_end`."""
    if source.leaf == static_prefix_end:
        return target
    keys, depth = tree.get_keys(source.leaf, static_prefix_end), tree.get_depth(source.leaf)
    leaf = tree.add_keys(target.leaf, keys)[-1][-1]
    copies = (
        NodeBreakpoint(tree.find_ancestor(leaf, depth - tree.get_depth(breakpoint.node)), breakpoint.has_long_ttl)
        for breakpoint in source.breakpoints
        if breakpoint.node > static_prefix_end
    )
    static_paths_id = tree.json_paths.drop_paths(source.json_paths_id, len(keys))
    json_paths_id = tree.json_paths.replace_beginning(source.json_paths_id, static_paths_id, target.json_paths_id)
    return replace(target, leaf=leaf, json_paths_id=json_paths_id, breakpoints=(*target.breakpoints, *copies))


def _append_block(tree: PrefixTree, prompt: Prompt, block: Block, json_path: str) -> Prompt:
    json_paths_id = tree.json_paths.append(prompt.json_paths_id, json_path)
    return replace(prompt, leaf=tree.add_block(prompt.leaf, block), json_paths_id=json_paths_id)

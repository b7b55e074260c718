import pickle
import random
from itertools import accumulate, takewhile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachebill.core.json_paths import NO_JSON_PATHS, JsonPathStore
from cachebill.core.node_values import NodeValues
from cachebill.core.prompt import Block, is_static_block
from cachebill.core.tree import ROOT, PrefixTree, VisitedNodes

PROMPTS = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=12)


def get_path_keys(tree, leaf):
    return [tree.keys[node] for node in tree.get_path(leaf)]


def add_prompts(tree, prompts):
    return [
        tree.add_blocks(ROOT, [Block(key, key, key, "text", "user", True, key % 7) for key in keys])[-1]
        for keys in prompts
    ]


def generate_edited_prompts(rng):
    """Return long prompts, each an earlier one with a range replaced and more keys appended."""
    key_count, prompts = rng.choice([2, 10, 10**9]), [[1]]
    for _ in range(40):
        keys, start = rng.choice(prompts[-3:]), rng.choice([0, 1, rng.randrange(200)])
        new_keys, suffix = ([rng.randrange(key_count) for _ in range(rng.randrange(1, limit))] for limit in (3, 12))
        prompts.append(keys[:start] + new_keys + keys[start + rng.randrange(4) :] + suffix)
    return prompts


def assert_has_only(tree, leaves, prompts):
    for leaf, keys in zip(leaves, prompts, strict=True):
        path = tree.get_path(leaf)
        assert get_path_keys(tree, leaf) == list(tree.get_keys(leaf)) == keys
        assert [tree.token_offsets[node] for node in path] == list(accumulate(key % 7 for key in keys))
        assert [tree.parents[node] for node in path] == [ROOT, *path[:-1]]
        assert [tree.get_depth(node) for node in path] == list(range(1, len(keys) + 1))
        middle = len(path) // 2
        assert tree.find_ancestor(leaf, middle) == path[-1 - middle]
        assert tree.find_child(tree.parents[path[middle]], leaf) == path[middle]
    assert len(tree) == len({tuple(keys[:depth]) for keys in prompts for depth in range(len(keys) + 1)})


@given(PROMPTS)
def test_add_hashes_creates_one_node_per_distinct_prefix(prompts):
    tree = PrefixTree()
    leaves = [tree.add_hashes(hashes, 16, 16 * len(hashes)) for hashes in prompts]
    assert [get_path_keys(tree, leaf) for leaf in leaves] == prompts
    assert len(tree) == len({tuple(hashes[:depth]) for hashes in prompts for depth in range(len(hashes) + 1)})
    assert all(tree.token_offsets[node] == 16 * len(tree.get_path(node)) for node in range(len(tree)))


@given(PROMPTS, PROMPTS)
def test_merge_tree_equals_tree_of_all_prompts(first, second):
    tree, other, whole = PrefixTree(), PrefixTree(), PrefixTree()
    for hashes in first:
        tree.add_hashes(hashes, 16, 16 * len(hashes))
    leaves = [other.add_hashes(hashes, 16, 16 * len(hashes)) for hashes in second]
    for hashes in first + second:
        whole.add_hashes(hashes, 16, 16 * len(hashes))
    numbers = tree.merge_tree(other)
    assert [get_path_keys(tree, numbers[leaf]) for leaf in leaves] == second
    assert (tree.parents, [*tree.keys], [*tree.token_offsets]) == (whole.parents, [*whole.keys], [*whole.token_offsets])


@pytest.mark.parametrize("seed", range(12))
def test_tree_keeps_prompts_through_merge_selection_and_overlay(seed):
    prompts = generate_edited_prompts(random.Random(seed))
    tree, other = PrefixTree(), PrefixTree()
    leaves, other_leaves = add_prompts(tree, prompts[::2]), add_prompts(other, prompts[1::2])
    overlay = tree.create_overlay()
    assert_has_only(overlay, leaves + add_prompts(overlay, prompts[1::2]), prompts[::2] + prompts[1::2])
    assert_has_only(tree, leaves, prompts[::2])

    numbers = tree.merge_tree(pickle.loads(pickle.dumps(other)))
    leaves, prompts = leaves + [numbers[leaf] for leaf in other_leaves], prompts[::2] + prompts[1::2]
    assert_has_only(tree, leaves, prompts)

    selected, numbers = tree.select_paths(leaves[::3])
    assert_has_only(selected, [numbers[leaf] for leaf in leaves[::3]], prompts[::3])
    assert selected.blocks.keys() == {key for keys in prompts[::3] for key in keys}


@settings(max_examples=50)
@given(PROMPTS, st.randoms())
def test_visited_nodes_equals_dictionary_of_first_visits(prompts, rng):
    tree, expected = PrefixTree(), {ROOT: -1}
    leaves, visited = add_prompts(tree, prompts), VisitedNodes(tree, -1)
    for value, leaf in enumerate(rng.choices(leaves, k=len(leaves))):
        path = [ROOT, *tree.get_path(leaf)]
        assert visited.find_deepest(leaf) == visited.add_path(leaf, value) == max(expected.keys() & path)
        expected = dict.fromkeys(path, value) | expected
        assert {node: visited.get_value(node) for node in range(len(tree)) if node in visited} == expected


@pytest.mark.parametrize(
    "build_keys",
    [
        pytest.param(lambda turn: [-turn, *range(2 * turn)], id="first-block-changes"),
        pytest.param(lambda turn: [-turn, *range(2 * turn), -turn], id="first-and-last-blocks-change"),
        pytest.param(lambda turn: [-turn, *[1, 2] * turn], id="messages-repeat"),
        pytest.param(lambda turn: range(turn, 3 * turn), id="window-slides"),
    ],
)
def test_tree_size_is_linear_in_turns_when_start_of_prompt_changes(build_keys):
    def measure_bytes(turn_count):
        tree = PrefixTree()
        add_prompts(tree, ([key % 2**64 for key in build_keys(turn)] for turn in range(1, turn_count)))
        return len(pickle.dumps(tree))

    assert measure_bytes(600) < 5 * measure_bytes(150)


def build_branching_tree(rng):
    """Return a tree whose paths cross many chains, and whose blocks are static down to a random depth."""
    tree, leaves, static_count = PrefixTree(), [ROOT], rng.randrange(40)
    for key in range(1, 300):
        role = "system" if key < static_count or rng.random() < 0.3 else "user"
        leaves.append(tree.add_block(rng.choice(leaves[-3:]), Block(key, key, key, "text", role, True, 1)))
    return tree


@pytest.mark.parametrize("seed", range(8))
def test_ancestor_searches_equal_scans_of_the_path(seed):
    rng = random.Random(seed)
    tree = build_branching_tree(rng)
    values = NodeValues(tree)
    for _ in range(600):
        leaf, node, depth = rng.randrange(len(tree)), rng.randrange(len(tree)), rng.randrange(4)
        path = [ROOT, *tree.get_path(leaf)]
        static_nodes = takewhile(lambda node: is_static_block(tree.get_block(node)), path[1:])
        assert tree.find_static_end(leaf) == max(static_nodes, default=ROOT)
        assert tree.find_ancestor(leaf, max(0, len(path) - 1 - depth)) == path[: depth + 1][-1]
        assert tree.find_ancestor(leaf, len(path)) == ROOT
        assert tree.find_common_ancestor(leaf, node) == max({*path} & {ROOT, *tree.get_path(node)})
        assert tree.is_on_path(node, leaf) == (node in path[1:])
        assert values.find_nearest(leaf) == max(values.keys() & path, default=ROOT)
        if rng.random() < 0.02:
            values[node] = 1


def test_merge_tree_keeps_each_size_of_block_with_two_estimates():
    def add_prompt(tree, first_key, token_count):
        keys = (first_key, *range(100, 140))
        return tree.add_blocks(ROOT, [Block(key, key, key, "text", "user", True, token_count) for key in keys])[-1]

    tree, other = PrefixTree(), PrefixTree()
    leaves, other_leaf = [add_prompt(tree, 1, 2), add_prompt(tree, 2, 3)], add_prompt(other, 3, 5)
    leaves.append(tree.merge_tree(other)[other_leaf])
    selected, numbers = tree.select_paths(leaves[1:])
    assert [tree.token_offsets[leaf] for leaf in leaves] == [82, 123, 205]
    assert [selected.token_offsets[numbers[leaf]] for leaf in leaves[1:]] == [123, 205]


def test_json_path_store_drops_and_replaces_paths_at_any_length():
    store, json_paths = JsonPathStore(), [f"messages[{index}]" for index in range(70)]
    old_id, new_id = store.append(NO_JSON_PATHS, "system"), store.extend(NO_JSON_PATHS, ["tools[0]", "system[0]"])
    for length in (70, 33, 64, 0):
        sequence_id = store.extend(old_id, json_paths[:length])
        for count in range(length + 3):
            expected = ["system", *json_paths][: max(0, 1 + length - count)]
            assert store.get_paths(store.drop_paths(sequence_id, count)) == expected
        replaced_id = store.replace_beginning(sequence_id, old_id, new_id)
        assert store.get_paths(replaced_id) == ["tools[0]", "system[0]", *json_paths[:length]]

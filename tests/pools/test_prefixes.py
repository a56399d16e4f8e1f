"""The radix tree of prefixes, against a plain dict."""

import random

from hybridstate.pools.prefixes import Prefix, PrefixTree


def test_the_tree_agrees_with_a_dict():
    rng, tree, stored = random.Random(0), PrefixTree(), {}
    for number in range(3000):
        # Tokens 1 and 257 have the same first byte.
        tokens = tuple(rng.choices([1, 257, 2], k=rng.randint(1, 6)))
        namespace = rng.choice([None, "other"])
        prefix = Prefix.of([*tokens, 9, 9], namespace).cut(len(tokens))
        own = {key: value for (space, key), value in stored.items() if space == namespace}
        heads = [tokens[:end] for end in range(len(tokens), 0, -1)]
        assert tree.matches(prefix) == [own[head] for head in heads if head in own]
        assert tree.get(prefix) == own.get(tokens)
        shared = [len(head) for head in heads if any(key[: len(head)] == head for key in own)]
        assert tree.num_shared(prefix) == max(shared, default=0)
        if tokens in own:
            tree.remove(prefix)
            del stored[namespace, tokens]
        elif len(stored) < 60:
            tree.add(prefix, number)
            stored[namespace, tokens] = number
    for namespace, tokens in stored:
        tree.remove(Prefix.of(tokens, namespace))
    assert not any(tree.num_shared(Prefix.of([token], None)) for token in (1, 257, 2))


def test_no_tokens_match_nothing():
    tree = PrefixTree()
    tree.add(Prefix.of([1], None), "one")
    empty = Prefix.of([], None)
    assert (tree.matches(empty), tree.get(empty), tree.num_shared(empty)) == ([], None, 0)

import random
from collections import Counter

from tpinfer.model.partition import Block, Sharding, partition, split_heads


def shapes(count=300):
    generator = random.Random(0)
    for _ in range(count):
        kv_heads = generator.randint(1, 12)
        heads = kv_heads * generator.randint(1, 9)
        yield heads, kv_heads, generator.randint(1, heads), generator


def test_every_query_head_has_one_owner_who_also_holds_its_kv_head():
    for heads, kv_heads, ranks, _ in shapes():
        owned = [split_heads(heads, kv_heads, ranks, rank) for rank in range(ranks)]
        assert [head for queries, _ in owned for head in queries] == list(range(heads))
        for queries, kvs in owned:
            served = Counter(head // (heads // kv_heads) for head in queries)
            assert queries and list(served) == list(kvs)
            assert len(set(served.values())) == 1  # one ratio of queries to KV heads within a rank


def test_kv_heads_are_copied_only_when_there_are_more_ranks_than_kv_heads():
    for heads, kv_heads, ranks, _ in shapes():
        assert sum(len(split_heads(heads, kv_heads, ranks, rank)[1]) for rank in range(ranks)) == max(ranks, kv_heads)


def test_fused_widths_are_tiled_exactly_and_level_out_over_the_layers():
    for heads, kv_heads, ranks, generator in shapes(100):
        units, layers = generator.randint(1, 60), generator.randint(1, 9)
        fused = (Sharding("w", 1, (("units", 16), ("units", 16))),)
        blocks = [
            Block("attention", "a", heads, kv_heads, (), "a"),
            *[Block("experts", "e", units, 0, fused, "e")] * layers,
        ]
        spans = [[shard.cuts()["w"].spans for shard in partition(blocks, ranks, rank)[1:]] for rank in range(ranks)]
        for layer in zip(*spans):
            assert sorted(row for own in layer for span in own for row in span) == list(range(32 * units))
            assert all(up.start - gate.start == 16 * units and len(up) == len(gate) for gate, up in layer)
        totals = [sum(len(gate) for gate, _ in own) for own in spans]
        assert max(totals) - min(totals) <= 16

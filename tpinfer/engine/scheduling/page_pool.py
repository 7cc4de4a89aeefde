"""Who holds each page of the cache, and which prefixes can be found in it. Bookkeeping only: it uses no torch."""

import hashlib
from bisect import bisect_left, insort
from collections import OrderedDict
from typing import NamedTuple

#: The bytes of one token's key.
KEY_BYTES = 8
#: The hash of the empty prefix.
ROOT = b""


def block_hash(parent: bytes, keys: bytes) -> bytes:
    """Name a prefix, by the name of the full pages before and the keys that follow them."""
    return hashlib.blake2b(parent + keys, digest_size=16).digest()


def _common_keys(one: bytes, other: bytes) -> int:
    if one == other:
        return len(one) // KEY_BYTES
    differing = (index for index, (left, right) in enumerate(zip(one, other)) if left != right)
    return next(differing, min(len(one), len(other))) // KEY_BYTES


class _Content(NamedTuple):
    parent: bytes
    keys: bytes


class PagePool:
    """A page is in use, cached or empty. A cached page has no holder, and can be found until it is needed again."""

    def __init__(self) -> None:
        self.ref_counts: list[int] = []
        self.empty: list[int] = []  # taken from the end, lowest first, so that a sequence's pages are consecutive
        self.cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.contents: dict[int, _Content] = {}
        #: For each prefix, the (keys, page) that continue it, sorted. The best match for any keys is then a neighbour.
        self.children: dict[bytes, list[tuple[bytes, int]]] = {}

    @property
    def num_pages(self) -> int:
        return len(self.ref_counts)

    @property
    def num_free(self) -> int:
        return len(self.empty) + len(self.cached)

    def resize(self, num_pages: int) -> None:
        """Add pages or drop the last ones, which must have no holder."""
        if num_pages == self.num_pages:
            return
        for page in range(num_pages, self.num_pages):
            self._forget(page)
            self.cached.pop(page, None)
        kept = [page for page in self.empty if page < num_pages]
        added = range(self.num_pages, num_pages)
        self.empty = sorted([*kept, *added], reverse=True)
        self.ref_counts = self.ref_counts[:num_pages] + [0] * len(added)

    def allocate(self) -> int:
        page = self.empty.pop() if self.empty else self.cached.popitem(last=False)[0]
        self._forget(page)
        self.ref_counts[page] = 1
        return page

    def share(self, page: int) -> None:
        self.cached.pop(page, None)
        self.ref_counts[page] += 1

    def release(self, pages: tuple[int, ...]) -> None:
        """Drop a hold on each page. The last will be evicted first, since the others are of use without it."""
        for page in reversed(pages):
            self.ref_counts[page] -= 1
            if self.ref_counts[page]:
                continue
            if page in self.contents:
                self.cached[page] = None
            else:
                self.empty.append(page)

    def publish(self, page: int, parent: bytes, keys: bytes) -> None:
        """Let others find the tokens that have been written to a page, which need not be full."""
        self._forget(page)
        self.contents[page] = _Content(parent, keys)
        insort(self.children.setdefault(parent, []), (keys, page))

    def find(self, parent: bytes, keys: bytes) -> tuple[int, int]:
        """Find the page after that prefix which starts with most of `keys`. Returns how many, and the page."""
        siblings = self.children.get(parent, [])
        index = bisect_left(siblings, (keys, 0))
        neighbours = siblings[max(0, index - 1) : index + 1]
        matches = [(_common_keys(keys, page_keys), page) for page_keys, page in neighbours]
        return max(matches, default=(0, 0))

    def _forget(self, page: int) -> None:
        content = self.contents.pop(page, None)
        if content:
            siblings = self.children[content.parent]
            del siblings[bisect_left(siblings, (content.keys, page))]
            if not siblings:
                del self.children[content.parent]


class StateCheckpoint(NamedTuple):
    row: int
    num_tokens: int
    prefix_hash: bytes
    ends_media: bool = False


class StateCheckpoints:
    """Recurrent state cannot be rewound, so a prefix can be reused only up to a point where its state was saved."""

    def __init__(self, rows: range) -> None:
        self.rows: OrderedDict[int, StateCheckpoint | None] = OrderedDict.fromkeys(rows)  # least recently used first

    def __bool__(self) -> bool:
        """False for a model with no recurrent state."""
        return bool(self.rows)

    @property
    def saved(self) -> list[StateCheckpoint]:
        return [checkpoint for checkpoint in self.rows.values() if checkpoint]

    def allocate(self) -> int:
        """Take the least recently used row.

        A video costs far more to read again than text, so states after media may keep up to half of the rows.
        """
        after_media = [checkpoint.row for checkpoint in reversed(self.saved) if checkpoint.ends_media]
        spared = after_media[: len(self.rows) // 2]
        row = next(row for row in self.rows if row not in spared)
        self.rows[row] = None
        self.touch(row)
        return row

    def publish(self, checkpoint: StateCheckpoint) -> None:
        self.rows[checkpoint.row] = checkpoint

    def touch(self, row: int) -> None:
        self.rows.move_to_end(row)

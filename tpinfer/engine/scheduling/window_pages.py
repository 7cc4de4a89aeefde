"""Storage for layers with a sliding window. Bookkeeping only: it uses no torch.

Those layers have a smaller pool of their own. A page of the main pool is lent a page there while some running sequence
can still see it, and keeps that until it is needed for another.
"""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple


class Loan(NamedTuple):
    page: int
    window_page: int


class WindowPages:
    def __init__(self, window: int, page_size: int, most_pages: int) -> None:
        """`most_pages` must cover the window of every running sequence, and a step's tokens."""
        self.window = window
        self.page_size = page_size
        self.most_pages = most_pages
        self.lent: OrderedDict[int, int] = OrderedDict()  # least recently written first
        self.num_pages = 0
        self.new_loans: list[Loan] = []

    def seen(self, start: int, stop: int) -> slice:
        """Return which of a sequence's pages tokens `start` to `stop` read or write."""
        return slice(max(0, start - self.window + 1) // self.page_size, -(-stop // self.page_size))

    def longest_prefix(self, pages: list[int], num_tokens: int) -> int:
        """Return the most of these tokens from which a sequence can go on, as their last window is still there."""
        while num_tokens:
            seen = self.seen(num_tokens, num_tokens)
            missing = [index for index in range(seen.start, seen.stop) if pages[index] not in self.lent]
            if not missing:
                break
            num_tokens = missing[0] * self.page_size
        return num_tokens

    def lend(self, pages: Iterable[int], in_use: Iterable[int], num_main_pages: int) -> None:
        """Give storage to `pages`, which are about to be written. The pages `in_use` keep theirs."""
        pages = list(pages)
        lacking = [page for page in pages if page not in self.lent]
        kept = {*pages, *in_use} if lacking else set()
        for page in lacking:
            if self.num_pages < min(self.most_pages, num_main_pages):
                window_page = self.num_pages
                self.num_pages += 1
            else:
                oldest_unused = next(borrower for borrower in self.lent if borrower not in kept)
                window_page = self.lent.pop(oldest_unused)
            self.lent[page] = window_page
            self.new_loans.append(Loan(page, window_page))
        for page in pages:
            self.lent.move_to_end(page)

    def take_loans(self) -> tuple[Loan, ...]:
        loans = tuple(self.new_loans)
        self.new_loans.clear()
        return loans

    def forget_all(self) -> None:
        self.lent.clear()
        self.new_loans.clear()
        self.num_pages = 0

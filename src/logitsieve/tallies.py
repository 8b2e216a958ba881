"""Running summaries of a long history, so that a `Sampler` does not scan it at every step.

Each gives the table of (token id, amount) that a backend would otherwise work out for itself.
"""

from collections import deque
from typing import Protocol

import numpy as np

from logitsieve.chain import Ids

UNDO_DEPTH = 1024
"""A rewind deeper than this builds the index of repeats afresh."""


class Tally(Protocol):
    length: int

    def push(self, token: int) -> None: ...

    def pop(self, token: int) -> bool:
        """Take back the latest token, which is `token`. False if that is no longer possible."""

    def table(self) -> Ids: ...


class Counts:
    """How often each token has occurred."""

    def __init__(self) -> None:
        self.length = 0
        self._places: dict[int, int] = {}
        self._pairs = np.zeros((256, 2), np.int64)

    def push(self, token: int) -> None:
        place = self._places.setdefault(token, len(self._places))
        if place == len(self._pairs):
            self._pairs = np.concatenate([self._pairs, np.zeros_like(self._pairs)])
        self._pairs[place, 0] = token
        self._pairs[place, 1] += 1
        self.length += 1

    def pop(self, token: int) -> bool:
        place = self._places[token]
        self._pairs[place, 1] -= 1
        if self._pairs[place, 1] == 0:  # It was the newest entry, so this leaves no gap.
            del self._places[token]
        self.length -= 1
        return True

    def table(self) -> Ids:
        return self._pairs[: len(self._places)]


class Repeats:
    """For each token, the longest ending of the history that it has followed before.

    This is a suffix automaton (Blumer et al., 1985). A node stands for runs of tokens that end at
    the same places. It knows the tokens that came next, and links to its next shorter ending.
    """

    def __init__(self, shortest: int, longest: int) -> None:
        self.length = 0
        self._shortest, self._longest = shortest, longest
        self._next: list[dict[int, int]] = [{}]
        self._link, self._size = [-1], [0]
        self._whole = 0
        # Queries start at the ending of `longest` tokens: a loop has ever more longer ones.
        self._ending = 0
        self._undo: deque[tuple[int, int, int, list[int], list[int], int]] = deque(
            maxlen=UNDO_DEPTH
        )

    def _add_node(self, size: int, link: int, following: dict[int, int]) -> int:
        self._next.append(following)
        self._link.append(link)
        self._size.append(size)
        return len(self._size) - 1

    def push(self, token: int) -> None:
        following, link, size = self._next, self._link, self._size
        new = self._add_node(self.length + 1, 0, {})
        node, added, redirected, split = self._whole, [], [], -1
        while node >= 0 and token not in following[node]:
            following[node][token] = new
            added.append(node)
            node = link[node]
        if node >= 0:
            link[new] = target = following[node][token]
            if size[target] != size[node] + 1:  # Its shorter runs now end here too: part them.
                split = target
                shorter = self._add_node(size[node] + 1, link[target], dict(following[target]))
                link[target] = link[new] = shorter
                while node >= 0 and following[node][token] == target:
                    following[node][token] = shorter
                    redirected.append(node)
                    node = link[node]
        self._undo.append((self._whole, self._ending, new, added, redirected, split))

        ending = following[self._shortened(self._ending)][token]
        self.length += 1
        self._whole, self._ending = new, self._shortened(ending)

    def _shortened(self, node: int) -> int:
        """The node, among this one and those it links to, that holds the ending we query."""
        reach = min(self.length, self._longest)
        while node > 0 and self._size[self._link[node]] >= reach:
            node = self._link[node]
        return node

    def pop(self, token: int) -> bool:
        if not self._undo:
            return False
        self._whole, self._ending, new, added, redirected, split = self._undo.pop()
        for node in redirected:
            self._next[node][token] = split
        for node in added:
            del self._next[node][token]
        if split >= 0:
            self._link[split] = self._link[new + 1]
        del self._next[new:], self._link[new:], self._size[new:]
        self.length -= 1
        return True

    def table(self) -> Ids:
        following, link, size = self._next, self._link, self._size
        found: dict[int, int] = {}
        node = self._ending
        while node >= 0 and size[node] >= self._shortest:
            if len(following[node]) > len(found):  # A shorter ending has all a longer one's tokens.
                found = dict.fromkeys(following[node], min(size[node], self._longest)) | found
            node = link[node]
        pairs = np.empty((len(found), 2), np.int64)
        pairs[:, 0], pairs[:, 1] = list(found), list(found.values())
        return pairs

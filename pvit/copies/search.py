"""Find the pairs of images that show one scene, and reuse what an earlier search compared."""

import hashlib

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pvit.copies.alignment import Match, compare
from pvit.copies.candidates import KeypointIndex
from pvit.copies.sketchbook import Sketches
from pvit.prefetch import prefetch_each
from pvit.progress import progress

MAX_ROUNDS = 6
# The digests of two images' pixels, and how well they match.
COMPARED = np.dtype([("pair", np.uint64, (2,)), ("match", np.uint8)])
_KEY_BYTES = 32


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    graph = coo_array((np.ones(len(pairs), bool), pairs.T), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def find_pairs(
    name: str,
    sketches: Sketches,
    summary: np.ndarray,
    asking: np.ndarray,
    confirmed: np.ndarray,
    workers: int | None,
) -> np.ndarray:
    """The `confirmed` pairs, and those that the `asking` images add, as rows of COMPARED.

    The images are distinct, and sorted by their pixels' digests. The result depends on nothing
    that the sketchbook has kept under `name`; that only saves time.

    A frame's nearest keypoints lie in the frames next to it. So the groups that grew search again,
    outside themselves, until a whole video is one group.
    """
    key = hashlib.sha256(summary.tobytes() + asking.tobytes() + confirmed.tobytes()).digest()
    saved = sketches.book.search(name)
    earlier = np.frombuffer(saved[_KEY_BYTES:], COMPARED)
    compared = earlier
    if saved[:_KEY_BYTES] != key:
        digests, compared = summary["digest"], earlier[:0]
        index = KeypointIndex(sketches, summary["count"])
        groups = _groups(digests, confirmed)
        for number in range(MAX_ROUNDS):
            proposed = index.pairs(groups, asking, seed=number)
            new = _compare(sketches, digests, proposed, np.append(earlier, compared), workers)
            compared = np.append(compared, new)
            if not len(joined := proposed[new["match"] > Match.NONE]):
                break
            groups = _groups(digests, np.append(confirmed, compared))
            asking = np.isin(groups, groups[joined])
        sketches.book.save_search(name, key + compared.tobytes())
    return np.append(confirmed, compared[compared["match"] > Match.NONE])


def _groups(digests: np.ndarray, compared: np.ndarray) -> np.ndarray:
    pairs = compared["pair"][compared["match"] > Match.NONE]
    return components(len(digests), digests.searchsorted(pairs))


def _compare(
    sketches: Sketches,
    digests: np.ndarray,
    pairs: np.ndarray,
    known: np.ndarray,
    workers: int | None,
) -> np.ndarray:
    """Rows of COMPARED for these pairs of rows. Only those that are not `known` are aligned."""

    def measure(pair: np.ndarray) -> Match:
        return compare(sketches[pair[0]], sketches[pair[1]])

    result = np.zeros(len(pairs), COMPARED)
    result["pair"] = digests[pairs]
    new, old = (np.ascontiguousarray(each["pair"]).view("S16") for each in (result, known))
    _, ours, theirs = np.intersect1d(new, old, return_indices=True)
    result["match"][ours] = known["match"][theirs]
    rest = np.delete(np.arange(len(pairs)), ours)
    matches = prefetch_each(measure, np.split(pairs[rest], range(64, len(rest), 64)), workers)
    shown = progress("Comparing", matches, len(rest), "pairs")
    result["match"][rest] = np.fromiter(shown, np.uint8)
    return result

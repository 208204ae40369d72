"""Imaginary users and films, and the ratings that they give rise to."""

import math
from dataclasses import dataclass

import numpy as np
import scipy.optimize
import scipy.special

from big_trcm.data.ratings.batches import Batch, Ids
from big_trcm.linalg.compiled import compiled

FIRST_DAY = np.datetime64("1999-11-11")
N_DAYS = 2243

# Spreads on the log scale, which give the Netflix Prize's median and mean counts at its size.
_ACTIVITY_SPREAD = 1.6
_POPULARITY_SPREAD = 2.43
# In stars.
_MEAN, _USER_BIAS, _FILM_BIAS, _INTERACTION, _NOISE = 3.3, 0.45, 0.4, 0.55, 0.75


@dataclass(frozen=True, eq=False)
class Population:
    """Users and films, with ids from 1.

    A rating is ``user bias + film bias + user taste · film taste + noise``, rounded to a whole
    star from 1 to 5. The noise is normal, with each user's own spread.

    Attributes
    ----------
    user_tastes, film_tastes : (n, rank) array
    users, films : record array
        Everything else about each.
    crowd : record array
        The users from the least active to the most, with their first two tastes.
    queue : array
        All users. Each film takes its share of them, so that nobody is without a rating.
    """

    user_tastes: np.ndarray
    film_tastes: np.ndarray
    users: np.ndarray
    films: np.ndarray
    crowd: np.ndarray
    queue: np.ndarray

    @classmethod
    def draw(cls, shape: tuple[int, int], n_ratings: int, rank: int, seed: int) -> "Population":
        rng = np.random.default_rng(seed)
        n_users, n_films = shape
        strengths = np.arange(1, rank + 1) ** -0.5
        strengths *= _INTERACTION / np.linalg.norm(strengths)
        user_tastes = rng.standard_normal((n_users, rank), np.float32)
        film_tastes = (rng.standard_normal((n_films, rank)) * strengths).astype(np.float32)

        users = np.zeros(n_users, [("bias", "f4"), ("noise", "f4"), ("first_day", "i4")])
        users["bias"] = rng.normal(0, _USER_BIAS, n_users)
        users["noise"] = _NOISE * rng.lognormal(-0.06, 0.25, n_users)
        users["first_day"] = N_DAYS * rng.power(3, n_users)
        crowd = np.zeros(n_users, [("user", "i4"), ("first", "f4"), ("second", "f4")])
        crowd["user"] = rng.permutation(n_users)
        for name, taste in zip(("first", "second"), user_tastes.T, strict=False):
            crowd[name] = taste[crowd["user"]]

        counted = [("count", "i8"), ("queue", "i8", (2,)), ("seed", "i8")]
        films = np.zeros(n_films, [("bias", "f4"), ("first_day", "i4"), *counted])
        fame = rng.permutation(scipy.special.ndtri((np.arange(n_films) + 0.5) / n_films))
        films["bias"] = _MEAN + _FILM_BIAS * (0.4 * fame + 0.9 * rng.standard_normal(n_films))
        films["first_day"] = N_DAYS * rng.random(n_films) ** 3
        films["count"] = _counts(fame, n_users, n_ratings)
        ends = np.cumsum(films["count"]) * n_users // n_ratings
        films["queue"] = np.column_stack([np.append(0, ends[:-1]), ends])
        films["seed"] = rng.integers(2**63, size=n_films)
        return cls(user_tastes, film_tastes, users, films, crowd, rng.permutation(n_users))

    def rate(self, group: range) -> Batch:
        """All ratings of a group of films. A film's ratings do not depend on its group."""
        counts = self.films["count"][group.start : group.stop]
        raters = np.empty(counts.sum(), np.int32)
        noise, delay = np.empty((2, len(raters)), np.float32)
        taken = np.zeros(len(self.users), bool)
        for film, end, count in zip(group, np.cumsum(counts), counts, strict=True):
            rng, own = np.random.default_rng(self.films["seed"][film]), slice(end - count, end)
            queued = self.queue[slice(*self.films["queue"][film])]
            raters[own][: len(queued)] = queued
            appeal = np.append(self.film_tastes[film, :2], 0.0)
            _choose_raters(rng, self.crowd, appeal, taken, len(queued), raters[own])
            raters[own].sort()
            noise[own], delay[own] = rng.standard_normal(count), rng.random(count) ** 2

        codes = np.repeat(np.arange(len(group), dtype=np.int32), counts)
        films = codes + group.start
        scores = self._scores(raters, films) + self.users["noise"][raters] * noise
        stars = np.clip(np.rint(scores), 1, 5).astype(np.int8)
        opening = np.maximum(self.users["first_day"][raters], self.films["first_day"][films])
        days = FIRST_DAY + opening + ((N_DAYS - 1 - opening) * delay).astype(np.int32)
        return Batch(Ids.of(raters + np.int64(1)), Ids(codes, np.array(group) + 1), stars, days)

    def expected(self, users: np.ndarray, films: np.ndarray) -> np.ndarray:
        """The true conditional mean of the ratings at these positions."""
        scores, spreads = self._scores(users, films), self.users["noise"][users]
        steps = (scipy.special.ndtr((scores - edge) / spreads) for edge in (1.5, 2.5, 3.5, 4.5))
        return sum(steps, np.ones(len(scores)))

    def _scores(self, users: np.ndarray, films: np.ndarray) -> np.ndarray:
        films = films.astype(np.int32, copy=False)
        users = users.astype(np.int32, copy=False)
        products = _products(self.user_tastes, self.film_tastes, users, films)
        return products + self.users["bias"][users] + self.films["bias"][films]


def _counts(fame: np.ndarray, n_users: int, n_ratings: int) -> np.ndarray:
    """Log-normal counts that level off, as even a hit is rated by only about half the users."""
    density = n_ratings / (n_users * len(fame))
    room = (n_users - 1) * max(0.49, 0.25 + density)

    def extras(shift: float) -> np.ndarray:
        return room * scipy.special.expit(_POPULARITY_SPREAD * fame + shift)

    wanted = n_ratings - len(fame)
    shift = scipy.optimize.brentq(lambda s: extras(s).sum() - wanted - 0.25, -100, 100)
    return 1 + np.diff(np.floor(np.cumsum(extras(shift))), prepend=0).astype(np.int64)


@compiled
def _choose_raters(
    rng: np.random.Generator,
    crowd: np.ndarray,
    appeal: np.ndarray,
    taken: np.ndarray,
    n_chosen: int,
    raters: np.ndarray,
) -> None:
    """Fill ``raters`` with distinct users, favoring the active and those who will like the film."""
    for user in raters[:n_chosen]:
        taken[user] = True
    while n_chosen < len(raters):
        # Drawing in proportion to a log-normal activity shifts its normal score by the spread.
        quantile = 0.5 * math.erfc(-(rng.standard_normal() + _ACTIVITY_SPREAD) / math.sqrt(2))
        person = crowd[min(int(quantile * len(crowd)), len(crowd) - 1)]
        liking = person["first"] * appeal[0] + person["second"] * appeal[1]
        if not taken[person["user"]] and rng.random() < max(0.1, 0.7 + liking):
            taken[person["user"]] = True
            raters[n_chosen] = person["user"]
            n_chosen += 1
    for user in raters:
        taken[user] = False


@compiled
def _products(
    left: np.ndarray, right: np.ndarray, left_rows: np.ndarray, right_rows: np.ndarray
) -> np.ndarray:
    products = np.empty(len(left_rows))
    for n in range(len(products)):
        total = 0.0
        for k in range(left.shape[1]):
            total += np.float64(left[left_rows[n], k]) * right[right_rows[n], k]
        products[n] = total
    return products

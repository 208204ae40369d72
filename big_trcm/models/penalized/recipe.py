"""Which method fits a matrix, and with which structures."""

from dataclasses import dataclass, replace

from big_trcm.models.likelihood.structures import POWERS, Structure

_LONGEST_SAMPLED = 256


@dataclass(frozen=True, eq=False)
class Recipe:
    """The first structure is that of the long side. ``penalty`` is None if it is to be chosen."""

    method: str
    structures: tuple[Structure, ...]
    penalty: float | None
    #: Whether a marginal model may win, as no structure was asked for.
    may_be_marginal: bool
    seed: int

    @classmethod
    def of(
        cls,
        method: str,
        asked: tuple[Structure, ...],
        shape: tuple[int, int],
        penalty: float | None,
        seed: int,
    ) -> "Recipe":
        """Settle the structures that are "auto", for a matrix whose rows are its long side."""
        given = [each.name for each in asked]
        if "neighbors" in given:
            raise ValueError(
                "The 'neighbors' structure has no likelihood to maximize, so it goes only with "
                "method='auto', and not with 'l1'. Use 'l1' for a sparse precision on that side."
            )
        if method == "gibbs":
            names = _sampled(given, shape, penalty)
        elif method == "marginal_em":
            names = _marginal(given)
        else:
            names = [("l1" if "l1" in given else "l2") if n == "auto" else n for n in given]
        if method != "gibbs" and not POWERS.keys() & names:
            raise ValueError(
                f"method={method!r} maximizes a penalized likelihood, so rows= or columns= must "
                f"be 'l1' or 'l2', but they are {sorted(given)}. Change one, or use method='auto'."
            )
        structures = tuple(replace(each, name=n) for each, n in zip(asked, names, strict=True))
        free = method == "one_step" and given == ["auto", "auto"]
        return cls("one_step" if method == "auto" else method, structures, penalty, free, seed)

    @property
    def may_rescale(self) -> bool:
        """Whether the short side's structure lets each line have a variance of its own."""
        return self.structures[1].name not in ("identity", "autoregressive")

    def without_row_means(self) -> "Recipe":
        long, short = self.structures
        return replace(self, structures=(replace(long, has_means=False), short))


def _marginal(given: list[str]) -> list[str]:
    if given[0] in ("auto", "identity") and given[1] != "identity":
        return ["identity", "l2" if given[1] == "auto" else given[1]]
    if given[1] in ("auto", "identity"):
        return ["l2" if given[0] == "auto" else given[0], "identity"]
    raise ValueError(
        f"method='marginal_em' models one side only, but the structures are {sorted(given)}. Set "
        "rows= or columns= to 'identity', or use method='ecm' for both sides."
    )


def _sampled(given: list[str], shape: tuple[int, int], penalty: float | None) -> list[str]:
    if penalty is not None or not set(given) <= {"auto", "identity", "diagonal", "l2"}:
        raise ValueError(
            "method='gibbs' has inverse-Wishart priors in place of a penalty. Leave penalty= out, "
            "and give rows= and columns= as 'auto', 'identity', 'diagonal' or 'l2' (dense)."
        )
    return [
        {"auto": "full" if size <= _LONGEST_SAMPLED else "diagonal", "l2": "full"}.get(name, name)
        for name, size in zip(given, shape, strict=True)
    ]

"""What a job will need, beside its budget."""

from dask.utils import format_bytes
from matplotlib.axes import Axes

from big_trcm import Plan
from big_trcm.plot.axes import BLUE, GRAY, Picture, label


def of_plan(plan: Plan) -> Picture:
    sizes = {"budget": plan.memory} | ({"each worker": plan.worker_bytes} if plan.workers else {})
    sizes |= {"this process": plan.driver_bytes, "scratch": plan.scratch_bytes}
    sizes |= {"output": plan.output_bytes}

    def space(ax: Axes) -> None:
        colors = [GRAY] + [BLUE] * (len(sizes) - 1)
        bars = ax.barh(list(sizes), list(sizes.values()), color=colors)
        ax.bar_label(bars, [format_bytes(size) for size in sizes.values()], padding=3)
        ax.set(xticks=[], xmargin=0.3)
        ax.yaxis.set_inverted(True)
        label(ax, f"What {plan.job} needs: it {'fits' if plan.fits else 'does not fit'}")

    return [{"space": space}]

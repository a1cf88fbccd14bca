"""Figures: quality against size, and a profile's widths."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.colors import BoundaryNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import turboquant_c as tq

from .quality import Result
from .samples import KL_LIMITS
from .settings import CONTROL
from .widths import WIDTHS

_TITLES = {
    "text": "Ordinary text",
    "recall": "Long-range recall",
    "facts": "Questions on facts",
    "pairs": "Look-ups among pairs",
    "chains": "Chains of variables",
}
_COLUMNS = 3
_MARKERS = "osD^vP*X"
_SMALLEST_KL = 1e-6  # the axis is logarithmic


def check_file_type(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"cannot draw {path}: name a .png, .svg or .pdf file")


def draw_quality(results: Sequence[Result], title: str, path: Path) -> None:
    tasks = list(results[0].scores)
    rows = math.ceil(len(tasks) / _COLUMNS)
    columns = math.ceil(len(tasks) / rows)
    figure = Figure(figsize=(3 + 3 * columns, 0.8 + 3 * rows), layout="constrained")
    figure.suptitle(title, parse_math=False)
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    for panel, task in zip(panels, tasks, strict=False):
        _draw_task(panel, task, results)
    for panel in panels[len(tasks) :]:
        panel.remove()
    figure.supylabel("KL divergence, nats a token", size="medium")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)


def _draw_task(panel: Axes, task: str, results: Sequence[Result]) -> None:
    for index, (label, points) in enumerate(_curves(results).items()):
        kls = [point.scores[task].kl for point in points]
        panel.errorbar(
            [point.bytes_per_token / 1024 for point in points],
            [max(kl.mean, _SMALLEST_KL) for kl in kls],
            yerr=[kl.standard_error or 0 for kl in kls],
            marker=_MARKERS[index % len(_MARKERS)],
            linestyle="-" if len(points) > 1 else "",
            capsize=3,
            label=label.replace("$", r"\$"),
        )
    noise = next((each.scores[task].kl.mean for each in results if each.setting == CONTROL), 0)
    if noise > _SMALLEST_KL:
        panel.axhline(noise, color="grey", linestyle=":", linewidth=1, label=CONTROL)
    limit = noise + KL_LIMITS[task]
    panel.axhline(limit, color="grey", linestyle="--", linewidth=1, label="limit of safe")
    panel.set(title=_TITLES[task], xlabel="KiB held a token", yscale="log")
    panel.grid(alpha=0.25)


def _curves(results: Sequence[Result]) -> dict[str, list[Result]]:
    """By label. The sizes of the model's own profile join, if their other options are equal."""
    curves: dict[str, list[Result]] = {}
    for result in (each for each in results if each.bits_per_value):
        profile = (result.options or {}).get("profile")
        is_own = profile == "auto" or isinstance(profile, float)
        label = "".join(("profile", *result.setting.partition(",")[1:]))
        other = result.setting + ", simulated" * result.simulated
        curves.setdefault(label if is_own else other, []).append(result)
    return {
        label: sorted(points, key=lambda point: point.bytes_per_token)
        for label, points in curves.items()
    }


def draw_widths(profile: tq.Profile, path: Path) -> None:
    """A cell for each layer and KV head. A layer with no entry is blank."""
    heads = max(layer.kv_heads for layer in profile.layers if layer)
    figure = Figure(figsize=(9, min(3 + 0.25 * heads, 10)), layout="constrained")
    figure.suptitle(f"{profile.model}: {profile.bits_per_value:.2f} bits a value", parse_math=False)
    panels = figure.subplots(2, 1, sharex=True)
    colours = colormaps["YlOrRd"].resampled(len(WIDTHS))
    steps = BoundaryNorm(np.arange(len(WIDTHS) + 1) - 0.5, len(WIDTHS))
    for panel, side in zip(panels, ("keys", "values"), strict=True):
        cells = np.full((heads, len(profile.layers)), np.nan)
        for index, layer in enumerate(profile.layers):
            for row, head in enumerate(layer.heads if layer else ()):
                cells[row, index] = WIDTHS.index(getattr(head, side))
        image = panel.imshow(cells, colours, steps, aspect="auto", interpolation="nearest")
        panel.set(title=side.capitalize(), ylabel="KV head")
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    panels[-1].set_xlabel("layer")
    figure.colorbar(image, ax=panels).set_ticks(range(len(WIDTHS)), labels=WIDTHS)
    figure.savefig(path, dpi=110)

"""Draws the speed-ups of the step table in docs/performance.md. It needs matplotlib."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
# A step's name, and the milliseconds of Tessera, PyTorch and JAX.
ROW = r"^\| ([a-z ]+) \| (\d+) \| (\d+) \| (\d+) \| [\d.]+x \| \d"


def main() -> None:
    rows = re.findall(ROW, (DOCS / "performance.md").read_text(), re.MULTILINE)
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for column, shift, label in ((2, -0.2, "over PyTorch"), (3, 0.2, "over JAX")):
        places = [index + shift for index in range(len(rows))]
        ratios = [int(row[column]) / int(row[1]) for row in rows]
        axes.bar_label(axes.barh(places, ratios, 0.4, label=label), fmt="{:.1f}x", padding=2)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("Speed-up of a training step, on two cores")
    axes.legend()
    figure.savefig(DOCS / "images" / "speed.png", dpi=100)


if __name__ == "__main__":
    main()

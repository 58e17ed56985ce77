"""Draws the speed-ups of the step table in docs/performance.md. It needs matplotlib."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
ROW = r"^\| ([a-z0-9 ]+) \| \d+ \| \d+ \| ([\d.]+)x \| ([\d.]+)x \| \d"


def main() -> None:
    rows = re.findall(ROW, (DOCS / "performance.md").read_text(), re.MULTILINE)
    figure = Figure(figsize=(7, 5), layout="constrained")
    axes = figure.subplots()
    for column, shift, label in ((1, -0.2, "as built"), (2, 0.2, "on the peer's BLAS")):
        places = [index + shift for index in range(len(rows))]
        axes.barh(places, [float(row[column]) for row in rows], 0.4, label=label)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.invert_yaxis()
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlabel("Speed-up over PyTorch, on two ranks")
    axes.legend()
    figure.savefig(DOCS / "images" / "speed.png", dpi=100)


if __name__ == "__main__":
    main()

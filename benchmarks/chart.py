"""Draws docs/speed.png from the table of seconds in docs/performance.md."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
COLOURS = ("#b5b5b5", "#8a9bb0", "#5f7691", "#d9480f")


def main():
    table = re.search(r"^\| Seconds \|.*\n(?:\|.*\n)+", (DOCS / "performance.md").read_text(), re.MULTILINE)[0]
    header, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table.splitlines())
    figure = Figure(figsize=(12, 2.3), layout="constrained")
    for axes, row in zip(figure.subplots(1, len(rows), sharey=True), rows, strict=True):
        seconds = [float(cell) if cell != "-" else 0 for cell in row[1:5]]
        bars = axes.barh(header[1:5], seconds, color=COLOURS)
        axes.bar_label(bars, [f"{value:g} s" if value else "not run" for value in seconds], padding=3)
        axes.set(xlim=(0, max(seconds) * 1.25), ylim=(3.6, -0.6), xticks=[])
        axes.set_title(row[0], fontsize=10, loc="left")
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    main()

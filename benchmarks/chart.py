"""Render docs/speed.svg from the first table of docs/speed.md: python -m benchmarks.chart"""

import re
from html import escape
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
LEFT_MARGIN_PIXELS, MAX_BAR_WIDTH_PIXELS, ROW_HEIGHT_PIXELS, TOP_MARGIN_PIXELS = 380, 360, 24, 44


def main() -> None:
    table_text = re.search(r"(?m)(^\|.*\n)+", (DOCS_DIRECTORY / "speed.md").read_text())[0]
    rows = [[cell.strip(" *") for cell in line.split("|")] for line in table_text.splitlines()[2:]]
    bars = [(row[1], float(next(cell for cell in row if cell.endswith("×"))[:-1])) for row in rows]
    pixels_per_speedup_unit = MAX_BAR_WIDTH_PIXELS / max(speedup for _, speedup in bars)
    height_pixels = TOP_MARGIN_PIXELS + ROW_HEIGHT_PIXELS * len(bars) + 12
    svg_elements = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT_MARGIN_PIXELS + MAX_BAR_WIDTH_PIXELS + 60}" '
        f'height="{height_pixels}" font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{LEFT_MARGIN_PIXELS}" y="24" font-weight="bold">Speedup over the baseline tool</text>',
    ]
    for bar_index, (label, speedup) in enumerate(bars):
        bar_top_y, bar_end_x = (
            TOP_MARGIN_PIXELS + ROW_HEIGHT_PIXELS * bar_index,
            LEFT_MARGIN_PIXELS + speedup * pixels_per_speedup_unit,
        )
        svg_elements += [
            f'<text x="{LEFT_MARGIN_PIXELS - 8}" y="{bar_top_y + 13}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LEFT_MARGIN_PIXELS}" y="{bar_top_y}" width="{bar_end_x - LEFT_MARGIN_PIXELS:.0f}" '
            'height="17" fill="#4f43dd"/>',
            f'<text x="{bar_end_x + 6:.0f}" y="{bar_top_y + 13}">{speedup}×</text>',
        ]
    baseline_x = f"{LEFT_MARGIN_PIXELS + pixels_per_speedup_unit:.0f}"
    svg_elements.append(
        f'<path d="M{baseline_x} {TOP_MARGIN_PIXELS - 6}V{height_pixels - 10}" stroke="#f90" stroke-width="2"/>'
    )
    (DOCS_DIRECTORY / "speed.svg").write_text("\n".join([*svg_elements, "</svg>\n"]))


if __name__ == "__main__":
    main()

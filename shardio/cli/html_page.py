"""Render a self-contained HTML page, without scripts or network requests. Strings that are not `Html` are escaped."""

import base64
import html
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_STYLE = """
:root { color-scheme: light dark; --background: #f6f7f9; --card: #fff; --text: #1b2028; --muted: #5c6675;
  --line: #e1e5eb; --bar: #2f6fde }
@media (prefers-color-scheme: dark) {
  :root { --background: #11141a; --card: #1a1f28; --text: #e6e9ef; --muted: #9aa5b5;
    --line: #2d3542; --bar: #6ea2ff } }
body { font: 15px/1.5 system-ui, sans-serif; background: var(--background); color: var(--text); max-width: 68rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.4rem }
h2 { font-size: 1.05rem; margin: 0; flex-basis: 100% }
section { display: flex; flex-wrap: wrap; align-items: start; gap: .75rem 2.5rem; margin: 1rem 0;
  padding: 1.1rem 1.4rem; background: var(--card); border: 1px solid var(--line); border-radius: 10px }
table { border-collapse: collapse; flex: 1 1 17rem; font-variant-numeric: tabular-nums }
th, td { text-align: start; vertical-align: top; padding: .3rem 1rem .3rem 0; unicode-bidi: plaintext }
tr + tr { border-top: 1px solid var(--line) }
th { width: 8rem; font-weight: 400; color: var(--muted) }
figure { margin: 0; flex: 2 1 26rem }
figcaption, small { color: var(--muted); font-size: .85rem }
svg { display: block; width: 100%; max-width: 44rem; overflow: visible }
svg text { fill: var(--muted); font-size: 12px }
svg line { stroke: var(--line) }
svg rect { fill: var(--bar) }
svg rect:hover { opacity: .7 }
article { flex-basis: 100%; display: flex; flex-wrap: wrap; gap: .5rem 2rem; padding-top: .75rem;
  border-top: 1px solid var(--line) }
article > div { flex: 1 1 20rem; min-width: 0 }
article figure { flex: 0 1 20rem }
article p { margin: .15rem 0; white-space: pre-wrap; unicode-bidi: plaintext }
audio { display: block; width: 100%; height: 2.4rem }
"""
_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; media-src data:"
_CHART_WIDTH = 600
_CHART_HEIGHT = 210
_PLOT_LEFT = 48
_PLOT_TOP = 12
_PLOT_BOTTOM = _CHART_HEIGHT - 22
_MAX_AXIS_LABELS = 11


class Html(str):
    """Markup that is already escaped."""


class Bar(NamedTuple):
    label: str
    value: float
    tooltip: str


def render_tag(name: str, *children: object, **attributes: object) -> Html:
    """Each `_` in an attribute name becomes `-`."""
    opening = "".join(f' {key.replace("_", "-")}="{html.escape(str(value))}"' for key, value in attributes.items())
    content = "".join(child if isinstance(child, Html) else html.escape(str(child)) for child in children)
    return Html(f"<{name}{opening}>{content}</{name}>")


def render_page(title: str, *sections: Html) -> bytes:
    metadata = Html(
        f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1"><style>{_STYLE}</style>'
    )
    head = render_tag("head", metadata, render_tag("title", title))
    body = render_tag("body", render_tag("h1", title), *sections)
    return f"<!doctype html>\n{render_tag('html', head, body, lang='en')}\n".encode(errors="backslashreplace")


def render_section(title: str, *children: Html) -> Html:
    """Tables and charts are laid out side by side if the window is wide enough."""
    return render_tag("section", render_tag("h2", title), *children)


def render_table(rows: Mapping[str, object]) -> Html:
    table_rows = [render_tag("tr", render_tag("th", name), render_tag("td", value)) for name, value in rows.items()]
    return render_tag("table", *table_rows)


def render_wide_table(rows: Mapping[str, str]) -> Html:
    table_rows = [render_tag("tr", render_tag("td", name), render_tag("td", text)) for name, text in rows.items()]
    return render_tag("table", *table_rows, style="flex-basis: 100%")


def render_bar_chart(caption: str, bars: Sequence[Bar], is_histogram: bool = False) -> Html:
    """Values must not be negative. A histogram's labels are at the left edges of its bars, and others are centered."""
    max_value = max((bar.value for bar in bars), default=0)
    elements, pixels_per_unit = _render_grid(max_value, is_integer=all(isinstance(bar.value, int) for bar in bars))
    bar_spacing = (_CHART_WIDTH - _PLOT_LEFT) / max(1, len(bars))
    for bar_index, bar in enumerate(bars):
        x = _PLOT_LEFT + bar_index * bar_spacing
        height = max(bar.value * pixels_per_unit, 1) if bar.value else 0  # Any nonzero value is visible.
        geometry = {
            "x": x + bar_spacing * 0.05,
            "y": _PLOT_BOTTOM - height,
            "width": bar_spacing * 0.9,
            "height": height,
        }
        rounded_geometry = {name: round(value, 2) for name, value in geometry.items()}
        elements.append(render_tag("rect", render_tag("title", bar.tooltip), **rounded_geometry, rx=1.5))
        if bar_index % math.ceil(len(bars) / _MAX_AXIS_LABELS) == 0:
            label_x = round(x if is_histogram else x + bar_spacing / 2, 1)
            elements.append(render_tag("text", bar.label, x=label_x, y=_CHART_HEIGHT - 5, text_anchor="middle"))
    return _render_figure(caption, elements)


def render_line_chart(caption: str, lines: Mapping[str, Sequence[tuple[float, float]]]) -> Html:
    """Plot the `(x, y)` points of each line, under a legend of their names. No value may be negative."""
    max_x, max_y = map(max, zip(*(point for points in lines.values() for point in points), strict=True))
    elements, pixels_per_unit = _render_grid(max_y, is_integer=False)
    x_scale = (_CHART_WIDTH - _PLOT_LEFT) / max_x
    x_step = _choose_grid_step(max_x, is_integer=True)
    for x in range(0, int(max_x) + 1, int(x_step)):
        label_x = round(_PLOT_LEFT + x * x_scale, 1)
        elements.append(render_tag("text", _format_axis_value(x), x=label_x, y=_CHART_HEIGHT - 5, text_anchor="middle"))
    legend = []
    for line_index, (name, points) in enumerate(lines.items()):
        color = f"hsl({(215 + 137 * line_index) % 360} 65% 50%)"
        pixels = " ".join(f"{_PLOT_LEFT + x * x_scale:.1f},{_PLOT_BOTTOM - y * pixels_per_unit:.1f}" for x, y in points)
        title = render_tag("title", name)
        elements.append(render_tag("polyline", title, points=pixels, fill="none", stroke=color, stroke_width=2))
        legend.append(render_tag("small", render_tag("span", "■ ", style=f"color: {color}"), f"{name} "))
    return _render_figure(caption, elements, *legend)


def _render_grid(max_value: float, is_integer: bool) -> tuple[list[Html], float]:
    """Return the labelled horizontal lines of a chart, and its vertical scale in pixels per unit."""
    max_value = max_value or 1
    grid_step = _choose_grid_step(max_value, is_integer)
    grid_line_count = math.ceil(max_value / grid_step)
    pixels_per_unit = (_PLOT_BOTTOM - _PLOT_TOP) / (grid_line_count * grid_step)
    elements = []
    for line_index in range(grid_line_count + 1):
        value = line_index * grid_step
        y = round(_PLOT_BOTTOM - value * pixels_per_unit, 1)
        elements.append(render_tag("line", x1=_PLOT_LEFT, x2=_CHART_WIDTH, y1=y, y2=y))
        elements.append(render_tag("text", _format_axis_value(value), x=_PLOT_LEFT - 8, y=y + 4, text_anchor="end"))
    return elements, pixels_per_unit


def _render_figure(caption: str, elements: list[Html], *legend: Html) -> Html:
    chart = render_tag("svg", *elements, viewBox=f"0 0 {_CHART_WIDTH} {_CHART_HEIGHT}", role="img", aria_label=caption)
    return render_tag("figure", render_tag("figcaption", caption), chart, *legend)


def render_sample(key: str, text: str, details: str, flac_files: Mapping[str, bytes]) -> Html:
    """Render a sample's text beside one audio player for each of `flac_files`, which are keyed by caption."""
    description = render_tag("div", render_tag("b", key), render_tag("p", text), render_tag("small", details))
    players = []
    for caption, data in flac_files.items():
        player = render_tag("audio", controls="", src=f"data:audio/flac;base64,{base64.b64encode(data).decode()}")
        players.append(render_tag("figure", render_tag("figcaption", caption), player))
    return render_tag("article", description, *players)


def _choose_grid_step(max_value: float, is_integer: bool) -> float:
    """Return a round step that covers `max_value` with at most five grid lines."""
    magnitude = 10.0 ** math.floor(math.log10(max_value))
    step = next(factor * magnitude for factor in (0.2, 0.5, 1, 2) if max_value <= 5 * factor * magnitude)
    return max(step, 1) if is_integer else step


def _format_axis_value(value: float) -> str:
    exponent = next((exponent for exponent in (3, 2, 1) if value >= 1000**exponent), 0)
    return f"{value / 1000**exponent:g}{('', 'k', 'M', 'G')[exponent]}"

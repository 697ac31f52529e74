"use strict";

const root = document.documentElement;
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const figures = new Map(
  [...document.querySelectorAll(".plot")].map((plot) => [plot, plot.firstChild.textContent]),
);

function themed(layout) {
  const colour = (name) => getComputedStyle(root).getPropertyValue(name).trim();
  const axis = { gridcolor: colour("--rule"), zeroline: false, automargin: true };
  const template = {
    layout: {
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { family: "system-ui, sans-serif", size: 12, color: colour("--faint") },
      margin: { l: 50, r: 12, t: 24, b: 40 },
      legend: { orientation: "h", x: 0, yref: "container", y: 0, yanchor: "bottom" },
      hoverlabel: { bgcolor: colour("--panel"), font: { color: colour("--ink") } },
      xaxis: axis,
      yaxis: axis,
    },
    data: { heatmap: [{ textfont: { color: colour("--ink") } }] },
  };
  return { height: 330, template, ...layout };
}

async function draw(isDark) {
  root.classList.toggle("dark", isDark);
  delete root.dataset.drawn;
  for (const [plot, text] of figures) {
    const { data, layout } = JSON.parse(text);
    const config = { displayModeBar: false, responsive: !layout.width };
    const sized = themed(layout);
    plot.style.height = `${sized.height}px`; // or it collapses when the window is resized
    await Plotly.newPlot(plot, data, sized, config);
  }
  root.dataset.drawn = "true";
}

function sortBy(header) {
  const body = header.closest("table").tBodies[0];
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const other of header.parentElement.children) other.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const valueOf = (row) => {
    const cell = row.cells[header.cellIndex];
    return cell.dataset.value ?? cell.textContent.trim();
  };
  const compare = (first, second) => {
    const [a, b] = [valueOf(first), valueOf(second)];
    if (a === "" || b === "") return (a === "") - (b === "");
    return sign * (Number.isNaN(a - b) ? a.localeCompare(b, undefined, { numeric: true }) : a - b);
  };
  body.append(...[...body.rows].sort(compare));
}

for (const header of document.querySelectorAll(".sortable th")) {
  header.tabIndex = 0;
  header.onclick = () => sortBy(header);
  header.onkeydown = (event) => event.key === "Enter" && sortBy(header);
}
document.getElementById("theme").onclick = () => draw(!root.classList.contains("dark"));
prefersDark.onchange = () => draw(prefersDark.matches);
draw(prefersDark.matches);

// The charts that are drawn from recent requests.
import { byId, copyOf, setText } from "./dom.js";

const CHART_POINTS = 60;
const share = (part, whole) => (whole ? (100 * part) / whole : null);

const CHARTS = [
  { title: "Tokens per second", unit: "", value: (r) => r.tokens_per_second },
  { title: "MTP acceptance", unit: "%", value: (r) => share(r.tokens.accepted, r.tokens.drafted) },
  { title: "Cache reuse", unit: "%", value: (r) => (r.mode ? share(r.tokens.cached, r.tokens.prompt) : null) },
].map((chart) => ({ ...chart, card: byId("charts").appendChild(copyOf("chart-card")) }));

function drawChart({ title, unit, value, card }, newestFirst) {
  const values = newestFirst.map(value).filter((v) => v !== null).slice(0, CHART_POINTS).reverse();
  const top = unit ? 100 : Math.max(1, ...values);
  const heights = values.length === 1 ? [values[0], values[0]] : values;
  const points = heights.map((v, i) => `${(100 * i) / (heights.length - 1)},${39 - (38 * v) / top}`).join(" ");
  setText(card.querySelector("h2"), title);
  setText(card.querySelector("strong"), values.length ? `${values.at(-1).toFixed(unit ? 0 : 1)}${unit}` : "–");
  setText(card.querySelector("p"), values.length ? `Last ${values.length} replies, from 0 to ${Math.round(top)}${unit}` : "No data yet");
  card.querySelector("svg").setAttribute("aria-label", title);
  card.querySelector("polyline").setAttribute("points", points);
  card.querySelector("polygon").setAttribute("points", points && `0,40 ${points} 100,40`);
}

export function drawCharts(newestFirst) {
  for (const chart of CHARTS) drawChart(chart, newestFirst);
}

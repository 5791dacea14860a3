// The table of recent requests, and the charts that are drawn from them.
import { byId, copyOf, element, setChildren, setText } from "./dom.js";

const CHART_POINTS = 60;
const seconds = (value) => (value === null ? "" : `${value.toFixed(2)} s`);
const share = (part, whole) => (whole ? (100 * part) / whole : null);

const COLUMNS = {
  Time: (r) => new Date(1000 * r.time).toLocaleTimeString(),
  Model: (r) => r.model || r.route,
  Mode: (r) => r.mode,
  Priority: (r) => r.priority,
  Status: (r) => `${r.status} ${r.error ?? ""}`,
  Wait: (r) => seconds(r.queue_wait),
  "First token": (r) => seconds(r.time_to_first_token),
  "Tokens in / out": (r) => `${r.tokens.prompt} / ${r.tokens.generated}`,
  "Tok/s": (r) => r.tokens_per_second?.toFixed(1) ?? "",
  Pauses: (r) => r.pauses || "",
  Repairs: (r) => r.adjustments.join(", "),
};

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

function row(request) {
  const tr = element("tr", "", request.error ? "failed" : "");
  tr.title = `${request.route} ${request.id}`;
  tr.append(...Object.values(COLUMNS).map((cell) => element("td", cell(request))));
  return tr;
}

let newestShown;

export function showRequests(newestFirst) {
  const newest = newestFirst[0]?.time ?? null;
  if (newest === newestShown) return;
  newestShown = newest;
  setChildren(byId("request-columns"), "th", Object.keys(COLUMNS));
  byId("requests").replaceChildren(...newestFirst.map(row));
  for (const chart of CHARTS) drawChart(chart, newestFirst);
}

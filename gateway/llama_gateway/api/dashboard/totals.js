// The day's totals, and what the warm cache holds.
import { byId, count, duration, element, joined, moment, setChildren, setText, size } from "./dom.js";

export function showToday({ requests, errors, prompt, cached, reread, generated, seconds_saved }) {
  const totals = {
    Requests: count(requests),
    Errors: count(errors),
    "Prompt reused": prompt ? `${Math.floor((100 * cached) / prompt)}%` : "–",
    "Reading saved": duration(seconds_saved),
    "Tokens read again": count(reread),
    "Tokens written": count(generated),
  };
  const tiles = Object.entries(totals).map(([name, value]) => {
    const tile = element("div");
    tile.append(element("dt", name, "quiet"), element("dd", value));
    return tile;
  });
  byId("today").replaceChildren(...tiles);
}

export function showWarm({ entries, bytes, limit }) {
  setText(byId("warm-total"), `${size(bytes)} of ${size(limit)}`);
  const line = (e) => joined([e.model, e.kind, e.tokens && `${count(e.tokens)} tokens`, size(e.bytes), `used ${moment(e.used)}`]);
  setChildren(byId("warm"), "li", entries.map(line));
}

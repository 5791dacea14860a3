// The day's totals, each client's account, and the warm conversations.
import { byId, count, duration, element, joined, moment, setChildren, setItems, setText, size } from "./dom.js";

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
  setItems(byId("today"), tiles);
}

function twoLines(title, figures, detail) {
  const [item, head] = [element("li"), element("div", "", "row")];
  head.append(element("span", title), element("span", figures, "figures quiet"));
  item.append(head, element("p", detail, "detail quiet"));
  return item;
}

const PLACES = { slot: "in a slot", ram: "in RAM", disk: "on disk" };

export function showWarm({ conversations, bytes, limit }) {
  setText(byId("warm-total"), `${size(bytes)} of ${size(limit)} on disk`);
  const row = (c) =>
    twoLines(
      joined([c.client ?? "An earlier client", c.model]),
      joined([`${count(c.tokens)} tokens`, c.bytes && size(c.bytes)]),
      joined([c.where.map((place) => PLACES[place]).join(" and "), `used ${moment(c.used)}`]),
    );
  setItems(byId("warm"), conversations.map(row));
}

export function showUsage(clients) {
  const row = ({ client, requests, read, reread, written, engine_seconds, rescues, costliest_cause: cause }) =>
    twoLines(
      client,
      joined([
        `${count(requests)} ${requests === 1 ? "request" : "requests"}`,
        `${count(read)} tokens read`,
        reread && `${count(reread)} of them again`,
        `${count(written)} written`,
        `${duration(engine_seconds)} of the engine's time`,
        ...Object.entries(rescues).map(([kind, times]) => `${times} × ${kind}`),
      ]),
      cause ? `${count(cause.tokens)} tokens by ${cause.cache_reason}. ${cause.remedy ?? ""}` : "",
    );
  setItems(byId("usage"), clients.map(row));
  setChildren(byId("clients"), "option", clients.map((account) => account.client));
}

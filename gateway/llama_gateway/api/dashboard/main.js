// Refreshes the page once a second, and says so when it cannot.
import { key, read, Refusal } from "./api.js";
import { drawCharts } from "./charts.js";
import { followStatus, forgetStatus } from "./chat.js";
import { byId, element, moment, setItems, setState, setText, size } from "./dom.js";
import { refreshHistory } from "./history.js";
import { refreshLog } from "./log.js";
import { showModels } from "./models.js";
import { showPause } from "./pause.js";
import { showInFlight } from "./requests.js";
import { showToday, showUsage, showWarm } from "./totals.js";
import { restoreFields, restorePlace } from "./view.js";

const REFRESH_MS = 1000;
// Adding up a day's journal takes the gateway a while.
const USAGE_MS = 5000;
let lastAnswer = null;
let lastUsage = -Infinity;
let isKeyRefused = false;

// The header and the advice are the gateway's own words, which `llama-gateway status` prints too.
function showStatus(status) {
  const { summary, advice, memory } = status;
  setState(byId("health"), summary.state);
  setText(byId("summary"), summary.message);
  setText(byId("ram"), `${size(memory.ram - memory.ram_available)} of ${size(memory.ram)} RAM in use`);
  setItems(byId("advice"), advice.map(({ level, message }) => element("li", message, level)));
  showPause(status.pause);
  showModels(status.models);
  showInFlight(status);
  showToday(status.today);
  followStatus(status);
}

async function refreshUsage() {
  if (performance.now() - lastUsage < USAGE_MS) return;
  lastUsage = performance.now();
  showUsage((await read("admin/usage")).clients);
}

function askForKey(isNeeded, problem = "") {
  isKeyRefused = isNeeded;
  byId("sign-in").hidden = !isNeeded;
  document.querySelector("main").hidden = byId("pausing").hidden = isNeeded;
  setText(byId("key-problem"), problem);
}

function showSilence(isSilent) {
  document.body.classList.toggle("stale", isSilent);
  const since = lastAnswer ? ` What is shown is from ${moment(lastAnswer)}.` : "";
  setText(byId("banner"), isSilent ? `The gateway does not answer. Trying again.${since}` : "");
  if (!isSilent) return;
  for (const badge of document.querySelectorAll(".state")) setState(badge, "unknown");
  setItems(byId("in-flight"), [element("li", "Unknown.", "quiet")]);
  setText(byId("summary"), "");
  forgetStatus();
}

async function refresh() {
  try {
    const status = await read("admin/status");
    showStatus(status);
    lastAnswer = Date.now() / 1000;
    askForKey(false);
    showSilence(false);
    // Only the status decides whether the gateway answers. A part that fails keeps what it shows.
    await Promise.allSettled([
      refreshHistory(status),
      read("admin/requests?status=200&limit=60").then(({ requests }) => drawCharts(requests)),
      read("admin/cache").then(showWarm),
      refreshUsage(),
      refreshLog(status.models),
    ]);
    restorePlace();
  } catch (error) {
    if (error instanceof Refusal && !error.needsKey) return setText(byId("banner"), error.message);
    setState(byId("health"), error.needsKey ? "locked" : "unreachable");
    showSilence(!error.needsKey);
    const why = error.code === "not_admin" ? "Wrong key: this page takes one of the admin_keys." : "Wrong key.";
    if (error.needsKey) askForKey(true, key.get() ? why : "");
  }
}

async function keepRefreshing() {
  if (!document.hidden && !isKeyRefused) await refresh();
  setTimeout(keepRefreshing, REFRESH_MS);
}

byId("sign-in").onsubmit = (event) => {
  event.preventDefault();
  const typed = byId("key").value.trim();
  byId("key").value = "";
  if (!key.isPossible(typed)) return askForKey(true, "Wrong key. A key has only Latin letters, digits and signs.");
  key.set(typed);
  isKeyRefused = false;
  setText(byId("key-problem"), "");
  refresh();
};

byId("key").oninput = () => setText(byId("key-problem"), "");

restoreFields();
keepRefreshing();

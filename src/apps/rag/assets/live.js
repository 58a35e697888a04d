// The node's live view. Users' text enters it through textContent alone.
import * as api from "./api.js";

const INTERVAL_MS = 1000;
const POINTS = 60; // In each curve.
const MAX_ROWS = 12;
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

const part = (selector) => document.querySelector(`#live ${selector}`);
const whole = (number) => Math.round(number).toLocaleString("en");
const percent = (share) => (Number.isFinite(share) ? `${(100 * share).toFixed(1)}%` : "–");
const fill = (used, capacity) => (capacity ? `${size(used)} of ${size(capacity)}` : "–");

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), UNITS.length - 1);
  return `${Number((bytes / 1024 ** power).toFixed(power ? 1 : 0))} ${UNITS[power]}`;
}

// Each has a value between two readings, where `rise` gives a counter's rate, and a line below it.
const GAUGES = {
  "hit-ratio": {
    value: (rise) => rise("hits") / (rise("hits") + rise("misses")),
    text: percent,
    top: 1,
    note: ({ hits, misses, hit_tokens: tokens, missed_tokens: missed }) =>
      `${percent(hits / (hits + misses))} of keys` +
      (tokens + missed ? `, ${percent(tokens / (tokens + missed))} of tokens` : "") +
      " so far",
  },
  read: {
    value: (rise) => rise("hit_bytes"),
    text: (rate) => `${size(rate)}/s`,
    note: (stats) => `${size(stats.hit_bytes)} so far`,
  },
  written: {
    value: (rise) => rise("put_bytes"),
    text: (rate) => `${size(rate)}/s`,
    note: (stats) => `${size(stats.put_bytes)} so far, ${whole(stats.evictions)} evictions`,
  },
  calls: {
    value: (rise) => rise("calls"),
    text: (rate) => `${whole(rate)}/s`,
    note: (stats) => `${whole(stats.calls)} so far, ${whole(stats.failed_calls)} failed`,
  },
};

const histories = Object.fromEntries(Object.keys(GAUGES).map((name) => [name, []]));
let earlier = null;

// A value that is not a number breaks the line.
function curve(values, top) {
  const scale = top ?? (Math.max(...values) || 1);
  const steps = values.map((value, at) => {
    if (!Number.isFinite(value)) return "";
    const point = `${POINTS - values.length + at} ${(1 - value / scale).toFixed(3)}`;
    return Number.isFinite(values[at - 1]) ? `L${point}` : `M${point}h0`;
  });
  return steps.join("");
}

function drawGauges(stats) {
  const now = performance.now();
  const goesOn = earlier?.stats.pid === stats.pid && earlier.stats.uptime_seconds <= stats.uptime_seconds;
  const rise = (name) => ((stats[name] - earlier.stats[name]) * 1000) / (now - earlier.when);
  for (const [name, { value, text, top, note }] of Object.entries(GAUGES)) {
    const history = goesOn ? [...histories[name], value(rise)].slice(-POINTS) : [];
    histories[name] = history;
    part(`.${name} b`).textContent = goesOn ? text(history.at(-1)) : "–";
    part(`.${name} small`).textContent = note(stats);
    part(`.${name} path`).setAttribute("d", curve(history, top));
  }
  earlier = { stats, when: now };
}

function meter(used, capacity) {
  if (!capacity) return "";
  return Object.assign(document.createElement("progress"), { max: capacity, value: used });
}

// A cell is a string, an element, or a list of them.
function drawTable(name, rows) {
  const left = rows.length - MAX_ROWS;
  const shown = left > 0 ? [...rows.slice(0, MAX_ROWS), [`and ${left} more`]] : rows;
  const body = part(`.${name} tbody`);
  body.replaceChildren();
  for (const cells of shown) {
    const row = body.insertRow();
    for (const cell of cells) row.insertCell().append(...[cell].flat());
  }
}

function tierRows(stats) {
  const tiers = ["memory", stats.disk_capacity_bytes && "disk", stats.cluster_nodes && "remote"];
  return tiers.filter(Boolean).map((tier) => {
    const amounts = [stats[`${tier}_used_bytes`], stats[`${tier}_capacity_bytes`]];
    const share = stats[`${tier}_hits`] / (stats.hits + stats.misses);
    return [tier, [fill(...amounts), meter(...amounts)], percent(share)];
  });
}

function draw({ stats, namespaces, nodes }) {
  drawGauges(stats);
  drawTable("tiers", tierRows(stats));
  drawTable(
    "namespaces",
    namespaces.map((space) => [
      space.name || "(default)",
      whole(space.objects),
      size(space.memory_bytes),
      size(space.disk_bytes),
      space.quota_bytes ? size(space.quota_bytes) : "–",
    ]),
  );
  drawTable(
    "nodes",
    nodes.map((node) => [
      node.address || "this one",
      node.host,
      node.health,
      whole(node.objects),
      fill(node.memory_used_bytes, node.memory_capacity_bytes),
      fill(node.disk_used_bytes, node.disk_capacity_bytes),
    ]),
  );
}

async function refresh() {
  try {
    const status = await api.status();
    draw(status);
    part(".state").textContent = status.nodes_error ?? "";
    part(".figures").classList.remove("stale");
  } catch (error) {
    part(".state").textContent = error.status === 401 ? "Give the token to see this." : error.message;
    part(".figures").classList.add("stale");
  }
}

export async function watchNode() {
  for (;;) {
    if (!document.hidden) await refresh();
    await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
  }
}

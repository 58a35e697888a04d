// Draws the live view of the node's statistics. Users' text is inserted only as text, never as HTML.
import * as api from "./api.js";

const INTERVAL_MS = 1000;
const POINTS = 60; // In each curve.
const MAX_ROWS = 12;
const UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

const find = (selector) => document.querySelector(`#live ${selector}`);
const integer = (number) => Math.round(number).toLocaleString("en");
const percent = (share) => (Number.isFinite(share) ? `${(100 * share).toFixed(1)}%` : "–");
const usage = (used, capacity) => (capacity ? `${size(used)} of ${size(capacity)}` : "–");

function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), UNITS.length - 1);
  return `${Number((bytes / 1024 ** power).toFixed(power ? 1 : 0))} ${UNITS[power]}`;
}

// `value` computes a gauge from `rateOf`, which returns a counter's rate between two samples.
// `caption` returns the line below the gauge.
const GAUGES = {
  "hit-ratio": {
    value: (rateOf) => rateOf("hits") / (rateOf("hits") + rateOf("misses")),
    text: percent,
    maximum: 1,
    caption: ({ hits, misses, hit_tokens: tokens, missed_tokens: missed }) =>
      `${percent(hits / (hits + misses))} of keys` +
      (tokens + missed ? `, ${percent(tokens / (tokens + missed))} of tokens` : "") +
      " so far",
  },
  read: {
    value: (rateOf) => rateOf("hit_bytes"),
    text: (rate) => `${size(rate)}/s`,
    caption: (stats) => `${size(stats.hit_bytes)} so far`,
  },
  written: {
    value: (rateOf) => rateOf("put_bytes"),
    text: (rate) => `${size(rate)}/s`,
    caption: (stats) => `${size(stats.put_bytes)} so far, ${integer(stats.evictions)} evictions`,
  },
  calls: {
    value: (rateOf) => rateOf("calls"),
    text: (rate) => `${integer(rate)}/s`,
    caption: (stats) => `${integer(stats.calls)} so far, ${integer(stats.failed_calls)} failed`,
  },
};

const histories = Object.fromEntries(Object.keys(GAUGES).map((name) => [name, []]));
let previous = null;

// A value that is not a number breaks the line.
function curve(values, maximum) {
  const scale = maximum ?? (Math.max(...values) || 1);
  const steps = values.map((value, index) => {
    if (!Number.isFinite(value)) return "";
    const point = `${POINTS - values.length + index} ${(1 - value / scale).toFixed(3)}`;
    return Number.isFinite(values[index - 1]) ? `L${point}` : `M${point}h0`;
  });
  return steps.join("");
}

function drawGauges(stats) {
  const now = performance.now();
  const isSameProcess = previous?.stats.pid === stats.pid && previous.stats.uptime_seconds <= stats.uptime_seconds;
  const rateOf = (name) => ((stats[name] - previous.stats[name]) * 1000) / (now - previous.when);
  for (const [name, { value, text, maximum, caption }] of Object.entries(GAUGES)) {
    const history = isSameProcess ? [...histories[name], value(rateOf)].slice(-POINTS) : [];
    histories[name] = history;
    find(`.${name} b`).textContent = isSameProcess ? text(history.at(-1)) : "–";
    find(`.${name} small`).textContent = caption(stats);
    find(`.${name} path`).setAttribute("d", curve(history, maximum));
  }
  previous = { stats, when: now };
}

function meter(used, capacity) {
  if (!capacity) return "";
  return Object.assign(document.createElement("progress"), { max: capacity, value: used });
}

// A cell is a string, an element, or a list of them.
function drawTable(name, rows) {
  const omitted = rows.length - MAX_ROWS;
  const shown = omitted > 0 ? [...rows.slice(0, MAX_ROWS), [`and ${omitted} more`]] : rows;
  const body = find(`.${name} tbody`);
  body.replaceChildren();
  for (const cells of shown) {
    const row = body.insertRow();
    for (const cell of cells) row.insertCell().append(...[cell].flat());
  }
}

function tierRows(stats) {
  const tiers = ["memory", stats.disk_capacity_bytes && "disk", stats.cluster_nodes && "remote"];
  tiers.push(stats.object_store_capacity_bytes && "object_store");
  return tiers.filter(Boolean).map((tier) => {
    const amounts = [stats[`${tier}_used_bytes`], stats[`${tier}_capacity_bytes`]];
    const share = stats[`${tier}_hits`] / (stats.hits + stats.misses);
    return [tier, [usage(...amounts), meter(...amounts)], percent(share)];
  });
}

function draw({ stats, namespaces, nodes }) {
  drawGauges(stats);
  drawTable("tiers", tierRows(stats));
  drawTable(
    "namespaces",
    namespaces.map((namespace) => [
      namespace.name || "(default)",
      integer(namespace.objects),
      size(namespace.memory_bytes),
      size(namespace.disk_bytes),
      namespace.quota_bytes ? size(namespace.quota_bytes) : "–",
    ]),
  );
  drawTable(
    "nodes",
    nodes.map((node) => [
      node.address || "this node",
      node.host,
      node.health,
      integer(node.objects),
      usage(node.memory_used_bytes, node.memory_capacity_bytes),
      usage(node.disk_used_bytes, node.disk_capacity_bytes),
    ]),
  );
}

async function refresh() {
  try {
    const status = await api.status();
    draw(status);
    find(".state").textContent = status.nodes_error ?? "";
    find(".figures").classList.remove("stale");
  } catch (error) {
    find(".state").textContent = error.status === 401 ? "Enter the access token to see this." : error.message;
    find(".figures").classList.add("stale");
  }
}

export async function watchNode() {
  for (;;) {
    if (!document.hidden) await refresh();
    await new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
  }
}

// Users' text enters the page through textContent alone.
import * as api from "./api.js";
import { watchNode } from "./live.js";

const HEALTH_INTERVAL_MS = 5000;

const byId = (id) => document.getElementById(id);
const copyOf = (id) => byId(id).content.firstElementChild.cloneNode(true);
const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);
const chosenMode = () => byId("question").elements.mode.value;

let documents = [];
let picked = []; // Ids, in the prompt's order.
let asking = null; // The AbortController of the question under way.

function show(element, text) {
  element.textContent = text ?? "";
  element.hidden = !text;
}

// Makes a listener that shows what goes wrong.
function action(body) {
  return async (event) => {
    event?.preventDefault();
    show(byId("problem"), null);
    try {
      await body();
    } catch (error) {
      if (error.status === 401) byId("sign-in").hidden = false;
      show(byId("problem"), error.message);
    }
  };
}

async function checkHealth() {
  const pill = byId("health");
  try {
    const { model, durable } = await api.health();
    pill.textContent = model?.name ?? "No engine";
    pill.classList.toggle("ok", model !== null);
    pill.title = "";
    byId("volatile").hidden = durable;
    // With no engine there is nothing to ask, so the node's figures come first.
    const main = document.querySelector("main");
    if (model === null && main.nextElementSibling === byId("live")) main.before(byId("live"));
  } catch (error) {
    pill.textContent = { 401: "Locked", 503: "The engine is down" }[error.status] ?? "No node";
    pill.classList.remove("ok");
    pill.title = error.message;
  }
}

async function refresh() {
  documents = await api.listDocuments();
  picked = picked.filter((id) => documents.some((entry) => entry.id === id));
  drawDocuments();
}

function drawDocuments() {
  const first = picked.map((id) => documents.find((entry) => entry.id === id));
  const others = documents.filter((entry) => !picked.includes(entry.id));
  byId("documents").replaceChildren(...[...first, ...others].map(documentRow));
  byId("no-documents").hidden = documents.length > 0;
}

function documentRow({ id, title, tokens, bytes, cached, fallback }) {
  const row = copyOf("document-row");
  const part = (selector) => row.querySelector(selector);
  const place = picked.indexOf(id);
  row.id = `document-${id}`;
  part(".title").textContent = part(".title").title = title;
  const size = tokens ? `${tokens} tokens` : `${bytes} bytes`;
  part(".facts").textContent = `${size} · ${cached ? "KV stored" : (fallback ?? "no KV now")}`;
  part(".place").textContent = place < 0 ? "–" : place + 1;
  part("input").checked = place >= 0;
  part(".up").disabled = place <= 0;
  part(".down").disabled = place < 0 || place === picked.length - 1;

  const repick = (selector, newPlace) => {
    part(selector).onclick = () => {
      picked = picked.filter((other) => other !== id);
      if (newPlace !== null) picked.splice(newPlace, 0, id);
      drawDocuments();
      byId(row.id).querySelector(selector).focus();
    };
  };
  repick("input", place < 0 ? picked.length : null);
  repick(".up", place - 1);
  repick(".down", place + 1);
  part(".delete").onclick = action(async () => {
    if (!confirm(`Delete “${title}”?`)) return;
    const { remains } = await api.deleteDocument(id).finally(refresh);
    show(byId("remains"), remains.length ? `“${title}” is deleted. ${remains.join(" ")}` : null);
  });
  return row;
}

// Each upload is a title and the request's body. One that fails does not hold up the others.
async function addAll(uploads) {
  const buttons = byId("add").querySelectorAll("button");
  const failures = [];
  for (const button of buttons) button.disabled = true;
  for (const [title, body] of uploads) {
    byId("progress").textContent = `Prefilling ${title}…`;
    try {
      const added = await api.addDocument(body);
      documents = [...documents.filter(({ id }) => id !== added.id), added];
      picked.push(added.id);
      drawDocuments();
    } catch (error) {
      failures.push(`${title}: ${error.message}.`);
    }
  }
  byId("progress").textContent = "";
  for (const button of buttons) button.disabled = false;
  if (failures.length > 0) throw new Error(failures.join(" "));
}

function clearRun(panel) {
  panel.lastElementChild.replaceWith(copyOf("run-body"));
}

// Returns the answer, or null if it failed.
async function run(panel, question) {
  const part = (selector) => panel.querySelector(selector);
  panel.ariaBusy = "true";
  try {
    const answer = await api.infer(question, (text) => part(".answer").append(text), asking.signal);
    part(".ttft").textContent = duration(answer.ttft_ms);
    part(".total").textContent = duration(answer.total_ms);
    part(".reused").textContent = `${answer.reused_tokens} / ${answer.prompt_tokens}`;
    part(".mode").textContent = question.use_kv_cache ? answer.mode : "full";
    show(part(".fallback"), answer.fallback);
    part(".reuse").replaceChildren(...answer.documents.map(reuseRow));
    return answer;
  } catch (error) {
    show(part(".problem"), asking.signal.aborted ? "Stopped." : error.message);
    return null;
  } finally {
    panel.ariaBusy = "false";
  }
}

function reuseRow({ title, tokens, reused_tokens: reused, refilled }) {
  const row = copyOf("reuse-row");
  row.querySelector(".title").textContent = title;
  row.querySelector("small").textContent = refilled ? "refilled" : `${reused} / ${tokens}`;
  Object.assign(row.querySelector("progress"), { max: tokens, value: reused });
  return row;
}

function verdict(cached, uncached) {
  const ratio = uncached.ttft_ms / cached.ttft_ms;
  const speed = ratio >= 1 ? `${ratio.toFixed(1)}× sooner` : `${(1 / ratio).toFixed(1)}× later`;
  const answers = cached.text === uncached.text ? "are the same" : "differ";
  return `The first token came ${speed}. The answers ${answers}.`;
}

async function ask() {
  const question = {
    doc_ids: [...picked],
    task: byId("task").value,
    gen_params: { max_tokens: byId("max-tokens").valueAsNumber },
  };
  const mode = chosenMode();
  const share = mode === "repair" && byId("share").value ? byId("share").valueAsNumber : null;
  const compares = byId("compare").checked;
  asking = new AbortController();
  byId("ask").disabled = true;
  byId("stop").hidden = false;
  byId("uncached").hidden = !compares;
  show(byId("verdict"), null);
  document.querySelectorAll(".run").forEach(clearRun);

  // One after the other, so that neither waits for the engine.
  const cached = await run(byId("cached"), { ...question, mode, share, use_kv_cache: true });
  if (cached && compares) {
    const uncached = await run(byId("uncached"), { ...question, use_kv_cache: false });
    if (uncached) show(byId("verdict"), verdict(cached, uncached));
  }
  byId("ask").disabled = false;
  byId("stop").hidden = true;
  if (cached) await refresh();
}

byId("sign-in").onsubmit = action(async () => {
  api.setToken(byId("token").value.trim());
  await Promise.all([refresh(), checkHealth()]);
  byId("sign-in").hidden = true;
});
byId("add").onsubmit = action(async () => {
  const title = byId("title").value || "Untitled";
  await addAll([[title, { title, text: byId("text").value }]]);
  byId("add").reset();
});
byId("choose-files").onclick = () => byId("files").click();
byId("files").onchange = action(async () => {
  const uploads = [...byId("files").files].map((file) => {
    const form = new FormData();
    form.append("title", file.name);
    form.append("file", file);
    return [file.name, form];
  });
  byId("files").value = "";
  await addAll(uploads);
});
byId("add-samples").onclick = action(async () => {
  const samples = await (await fetch("samples.json")).json();
  byId("task").value ||= samples.task;
  await addAll(samples.documents.map((sample) => [sample.title, sample]));
});
byId("question").onsubmit = action(ask);
byId("question").onchange = () => (byId("share").disabled = chosenMode() !== "repair");
byId("stop").onclick = () => asking.abort();

document.querySelectorAll(".run").forEach(clearRun);
action(refresh)();
watchNode();
for (;;) {
  await checkHealth();
  await new Promise((resolve) => setTimeout(resolve, HEALTH_INTERVAL_MS));
}

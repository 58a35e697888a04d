// Runs the page's document list and question form. Users' text is inserted only as text, never as HTML.
import * as api from "./api.js";
import { watchNode } from "./live.js";

const HEALTH_INTERVAL_MS = 5000;

const byId = (id) => document.getElementById(id);
const cloneTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);
const duration = (ms) => (ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(2)} s`);
const chosenMode = () => byId("question").elements.mode.value;

let documents = [];
let picked = []; // Ids, in the prompt's order.
let pendingQuestion = null; // The AbortController of the question in progress.

function show(element, text) {
  element.textContent = text ?? "";
  element.hidden = !text;
}

// Wraps `body` as an event listener that displays its errors.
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
    // With no engine there is nothing to ask, so the node's statistics come first.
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
  const row = cloneTemplate("document-row");
  const find = (selector) => row.querySelector(selector);
  const position = picked.indexOf(id);
  row.id = `document-${id}`;
  find(".title").textContent = find(".title").title = title;
  const size = tokens ? `${tokens} tokens` : `${bytes} bytes`;
  find(".details").textContent = `${size} · ${cached ? "KV stored" : (fallback ?? "KV not stored")}`;
  find(".position").textContent = position < 0 ? "–" : position + 1;
  find("input").checked = position >= 0;
  find(".up").disabled = position <= 0;
  find(".down").disabled = position < 0 || position === picked.length - 1;

  const bindMove = (selector, newPosition) => {
    find(selector).onclick = () => {
      picked = picked.filter((other) => other !== id);
      if (newPosition !== null) picked.splice(newPosition, 0, id);
      drawDocuments();
      byId(row.id).querySelector(selector).focus();
    };
  };
  bindMove("input", position < 0 ? picked.length : null);
  bindMove(".up", position - 1);
  bindMove(".down", position + 1);
  find(".delete").onclick = action(async () => {
    if (!confirm(`Delete “${title}”?`)) return;
    const { remains } = await api.deleteDocument(id).finally(refresh);
    show(byId("remains"), remains.length ? `“${title}” is deleted. ${remains.join(" ")}` : null);
  });
  return row;
}

// Each upload is a title and a request body. A failed upload does not stop the others.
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
  panel.lastElementChild.replaceWith(cloneTemplate("run-body"));
}

// Returns the answer, or null if it failed.
async function run(panel, question) {
  const find = (selector) => panel.querySelector(selector);
  panel.ariaBusy = "true";
  try {
    const answer = await api.infer(question, (text) => find(".answer").append(text), pendingQuestion.signal);
    find(".ttft").textContent = duration(answer.ttft_ms);
    find(".total").textContent = duration(answer.total_ms);
    find(".reused").textContent = `${answer.reused_tokens} / ${answer.prompt_tokens}`;
    find(".mode").textContent = question.use_kv_cache ? answer.mode : "full";
    show(find(".fallback"), answer.fallback);
    find(".reuse").replaceChildren(...answer.documents.map(reuseRow));
    return answer;
  } catch (error) {
    show(find(".problem"), pendingQuestion.signal.aborted ? "Stopped." : error.message);
    return null;
  } finally {
    panel.ariaBusy = "false";
  }
}

function reuseRow({ title, tokens, reused_tokens: reused, refilled }) {
  const row = cloneTemplate("reuse-row");
  row.querySelector(".title").textContent = title;
  row.querySelector("small").textContent = refilled ? "refilled" : `${reused} / ${tokens}`;
  Object.assign(row.querySelector("progress"), { max: tokens, value: reused });
  return row;
}

function compareRuns(cached, uncached) {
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
  pendingQuestion = new AbortController();
  byId("ask").disabled = true;
  byId("stop").hidden = false;
  byId("uncached").hidden = !compares;
  show(byId("comparison"), null);
  document.querySelectorAll(".run").forEach(clearRun);

  // Run the two requests in sequence, so that neither one's timing includes waiting for the other.
  const cached = await run(byId("cached"), { ...question, mode, share, use_kv_cache: true });
  if (cached && compares) {
    const uncached = await run(byId("uncached"), { ...question, use_kv_cache: false });
    if (uncached) show(byId("comparison"), compareRuns(cached, uncached));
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
byId("stop").onclick = () => pendingQuestion.abort();

document.querySelectorAll(".run").forEach(clearRun);
action(refresh)();
watchNode();
for (;;) {
  await checkHealth();
  await new Promise((resolve) => setTimeout(resolve, HEALTH_INTERVAL_MS));
}

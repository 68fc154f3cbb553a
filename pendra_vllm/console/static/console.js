// Keeps the page current, and sends its changes.

import { patchChildren } from "./patch.js";

const NO_ANSWER = "The console doesn't answer.";
const $ = (selector) => document.querySelector(selector);
const main = $("main");
let [keeper, updatedAt, asked, answered] = [$("[data-keeper]")?.dataset.keeper, new Date(), 0, 0];

function send(path, body) {
  const Authorization = `Bearer ${encodeURIComponent(sessionStorage.token ?? "")}`;
  const headers = { Authorization, "Content-Type": "application/json" };
  const how = body ? { method: "POST", body: JSON.stringify(body) } : { signal: AbortSignal.timeout(8000) };
  return fetch(path, { headers, ...how });
}

// The style sheet shows these once a table is too narrow for its own headings.
function labelCells(root) {
  for (const cell of root.querySelectorAll("tbody td")) {
    cell.dataset.label = cell.closest("table").tHead?.rows[0].cells[cell.cellIndex]?.textContent ?? "";
  }
}

function markEdits() {
  for (const input of main.querySelectorAll("input")) {
    input.toggleAttribute("data-edited", input.value !== input.defaultValue);
  }
}

function show(html) {
  const fresh = document.createElement("main");
  fresh.innerHTML = html;
  labelCells(fresh);
  patchChildren(main, fresh);
  markEdits();
  updatedAt = new Date();
  const now = $("[data-keeper]")?.dataset;
  if (now && keeper && now.keeper !== keeper) {
    $("#restarted time").textContent = now.since;
    $("#restarted").hidden = false;
  }
  keeper = now?.keeper ?? keeper;
}

async function refresh() {
  const turn = ++asked;
  let html, problem;
  try {
    const response = await send("live");
    if (response.ok) html = await response.text();
    else problem = (await response.json()).detail;
  } catch {
    problem = NO_ANSWER;
  }
  if (turn < answered) return; // A later answer has overtaken it.
  answered = turn;
  $("#offline").hidden = !problem;
  if (!problem) return show(html);
  if (main.children.length) problem += ` These figures are old, from ${updatedAt.toLocaleTimeString()}.`;
  if ($("#offline").textContent !== problem) $("#offline").textContent = problem; // Read out once.
}

function ask({ question, loss }) {
  const [dialog, yes] = [$("#confirm"), $("#confirm .danger")];
  $("#question").textContent = question;
  $("#loss").textContent = loss;
  // It opens under the pointer, where a second click or tap may be on its way.
  dialog.onclick = (event) => {
    if (event.detail > 1) event.preventDefault();
  };
  yes.disabled = true;
  clearTimeout(ask.timer);
  ask.timer = setTimeout(() => (yes.disabled = false), 600);
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

// Gives what to say, and whether it failed.
async function change(request) {
  const response = await send("settings", request);
  const { detail } = await response.json();
  if (response.status !== 409) return [detail, !response.ok];
  return (await ask(detail)) ? change({ ...request, confirmed: true }) : ["Nothing was changed."];
}

function say(text, failed) {
  $("#said").textContent = text;
  $("#said").className = failed ? "failed" : "";
  clearTimeout(say.timer);
  say.timer = setTimeout(() => ($("#said").textContent = ""), failed ? 15000 : 5000);
}

async function apply(form, value) {
  say("");
  const outcome = await change({ key: form.id, value }).catch(() => [NO_ANSWER, true]);
  await refresh();
  if (form.elements.value?.value === value) form.reset(); // Back to what is in effect.
  markEdits();
  say(...outcome);
}

// From the printed address, or the token alone.
function takeToken(text) {
  if (text) sessionStorage.token = text.split("token=").pop().trim().slice(0, 200);
  history.replaceState(null, "", location.pathname);
  return refresh();
}

// One change at a time, so that a dialog is about one, and a double click sends one.
const waiting = new Set();
let queue = Promise.resolve();
main.addEventListener("submit", (event) => {
  event.preventDefault();
  const form = event.target;
  const value = form.elements.value?.value ?? event.submitter.value;
  const name = `${form.id}=${value}`;
  if (form.id === "token") return takeToken(value), form.reset();
  if (waiting.has(name)) return;
  waiting.add(name);
  queue = queue.then(() => apply(form, value)).catch(reportError).then(() => waiting.delete(name));
});

const tokenInAddress = () => takeToken(new URLSearchParams(location.hash.slice(1)).get("token"));
main.addEventListener("input", markEdits);
$("#restarted button").onclick = () => ($("#restarted").hidden = true);
addEventListener("hashchange", tokenInAddress);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
labelCells(main);
await tokenInAddress();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, 1000));
  if (!document.hidden) await refresh();
}

const main = document.querySelector("main");
const said = document.querySelector("#said");
const parts = (root) => [...root.querySelectorAll("[data-part]")];

function takeToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (!token) return;
  sessionStorage.token = token;
  history.replaceState(null, "", location.pathname);
}

// Only what has changed is replaced, so typing and selections elsewhere survive.
async function refresh() {
  const fresh = document.createElement("main");
  try {
    const response = await fetch("live", { signal: AbortSignal.timeout(15000) });
    if (!response.ok) throw new Error(response.statusText);
    fresh.innerHTML = await response.text();
  } catch {
    document.querySelector("#offline").hidden = false;
    return;
  }
  document.querySelector("#offline").hidden = true;
  const [shown, wanted] = [parts(main), parts(fresh)];
  if (shown.length !== wanted.length) return main.replaceChildren(...fresh.children);
  shown.forEach((part, at) => part.isEqualNode(wanted[at]) || part.replaceWith(wanted[at]));
}

function ask(id, text) {
  const dialog = document.getElementById(id);
  dialog.querySelector("p").textContent = text;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "yes")));
}

async function change(request) {
  const response = await fetch("settings", {
    method: "POST",
    headers: {
      "Content-Type": "application/json",
      Authorization: `Bearer ${encodeURIComponent(sessionStorage.token ?? "")}`,
    },
    body: JSON.stringify(request),
  });
  const { detail } = await response.json();
  if (response.status === 401 && (await ask("token", detail))) {
    sessionStorage.token = document.querySelector("#token input").value.trim();
    return change(request);
  }
  if (response.status === 409) {
    if (await ask("confirm", detail)) return change({ ...request, confirmed: true });
    return say("Nothing was changed.", false);
  }
  say(detail, !response.ok);
}

function say(text, failed) {
  said.textContent = text;
  said.className = failed ? "failed" : "";
  clearTimeout(say.timer);
  say.timer = setTimeout(() => (said.textContent = ""), failed ? 15000 : 5000);
}

main.addEventListener("submit", async (event) => {
  event.preventDefault();
  const form = event.target;
  const value = form.elements.value?.value ?? event.submitter.value;
  await change({ key: form.dataset.key, value }).catch(() => say("The console doesn't answer.", true));
  await refresh();
});

addEventListener("hashchange", takeToken);
takeToken();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, 1000));
  if (!document.hidden) await refresh();
}

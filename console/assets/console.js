// Every page works without this script. It keeps pages up to date, opens questions
// in a dialog, and adds keys. It only ever moves nodes that the server has rendered.

const $ = (selector, root = document) => root.querySelector(selector);
const dialog = $("dialog");
const busy = (is) => document.body.classList.toggle("busy", is);

// load resolves to a page's status and document. The status is 0 if nobody answered.
function load(url) {
  return new Promise((resolve) => {
    const request = new XMLHttpRequest();
    request.open("GET", url);
    request.responseType = "document";
    request.timeout = 30_000;
    request.setRequestHeader("Pgmill-Background", "1");
    request.onloadend = () => resolve({ status: request.status, page: request.response });
    request.send();
  });
}

// patch makes old like fresh. What has not changed stays, and so keeps the focus.
function patch(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.childNodes.length !== fresh.childNodes.length || !old.cloneNode().isEqualNode(fresh.cloneNode())) {
    old.replaceWith(fresh);
    return;
  }
  const children = [...fresh.childNodes];
  [...old.childNodes].forEach((child, i) => patch(child, children[i]));
}

const targetOf = (control) => control.href ?? control.form?.action;
let updated = new Date();

async function refresh(url) {
  const { status, page } = await load(url);
  const fresh = page && $("main", page);
  const down = status >= 500 || !fresh;
  const stale = $("#stale");
  // What was last seen is more use than an error, so it stays, marked as old.
  stale.hidden = !down || Boolean(fresh && $("main #trouble"));
  if (down) {
    const why = status === 403 ? "The console refuses this browser." : fresh && status === 503 ? "The database does not answer." : "The console does not answer.";
    const text = `${why} This is how things stood at ${updated.toISOString().slice(11, 19)} UTC. Trying again…`;
    if (stale.textContent !== text) stale.textContent = text;
    return;
  }
  updated = new Date();
  if (dialog.open || !getSelection().isCollapsed) return;
  const focused = document.activeElement;
  patch($("main"), fresh);
  document.title = page.title;
  if (!focused.isConnected && targetOf(focused)) {
    [...document.querySelectorAll("main a, main button")].find((c) => targetOf(c) === targetOf(focused))?.focus({ preventScroll: true });
  }
}

// The slower a page is, the less often it is read.
async function keepLive() {
  let took = performance.now();
  while ($("main").dataset.live) {
    await new Promise((resolve) => setTimeout(resolve, Math.min(Math.max(3000, 8 * took), 10_000)));
    const began = performance.now();
    if (!document.hidden) await refresh($("main").dataset.live);
    took = performance.now() - began;
  }
}

async function ask(url) {
  busy(true);
  const { page } = await load(url);
  busy(false);
  const sheet = page && $(".sheet", page);
  if (!sheet) return location.assign(url);
  $("h1", sheet).after(...page.querySelectorAll(".warnings > *"));
  dialog.replaceChildren(sheet);
  dialog.showModal();
}

addEventListener("click", (event) => {
  const link = event.target.closest("a");
  if (event.target === dialog || (dialog.open && link?.matches("[data-close]"))) {
    event.preventDefault();
    dialog.close();
  } else if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) {
    return;
  } else if (link.matches("[data-asks]")) {
    event.preventDefault();
    ask(link.href);
  } else if (!link.hash && !link.matches("[download]")) {
    busy(true);
  }
});

addEventListener("submit", (event) => {
  const form = event.target;
  if (form.matches("[data-asks]")) {
    event.preventDefault();
    ask(`${form.action}?${new URLSearchParams(new FormData(form, event.submitter))}`);
    return;
  }
  busy(true);
  // A second click would cut the first one's change short.
  if (form.method === "post") event.submitter.disabled = true;
});

// Empty fields would only clutter the address.
$("form.filter")?.addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (value === "" && name !== "ref") formData.delete(name);
});

addEventListener("pageshow", (event) => event.persisted && location.reload());

let previousKey;
addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || dialog.open || event.target.matches("input:not([type=checkbox])")) return;
  const going = previousKey === "g";
  previousKey = event.key;
  if (going) {
    $(`[data-key="${CSS.escape(event.key)}"]`)?.click();
  } else if (event.key === "/") {
    event.preventDefault();
    const search = $("form.filter [name=q]") ?? $("#search");
    search.focus();
    search.select();
  } else if (event.key === "j" || event.key === "k") {
    const rows = [...document.querySelectorAll("[data-row]:has(a, button)")];
    const row = rows[rows.indexOf(event.target.closest("[data-row]")) + (event.key === "j" ? 1 : -1)];
    if (row) $("a, button", row).focus();
  }
});

// The address that "pgmill console" prints has a token, which is in a cookie by now.
const here = new URL(location);
if (here.searchParams.has("token")) {
  here.searchParams.delete("token");
  history.replaceState(null, "", here);
}

keepLive();

// Conveniences only: every page and button works without scripts.
import { keepingFocus, parse, patchRows } from "./patching.js";
import { shielding } from "./presses.js";
import { hasOtherZone, show } from "./updates.js";

const PATIENCE = 15_000;
const NO_ANSWER = "The server did not answer, so this may or may not have been done. Trying again cannot do it twice.";
const message = document.getElementById("message");
const wayBack = document.getElementById("way-back"); // of a question

// The server words all times, so it is told the viewer's zone.
{
  const { zone, root } = document.documentElement.dataset;
  const own = Intl.DateTimeFormat().resolvedOptions().timeZone;
  const cookie = `hookcron_zone=${encodeURIComponent(own)}`;
  const isStored = () => document.cookie.split("; ").includes(cookie);
  if (!isStored()) {
    document.cookie = `${cookie}; path=${root}; max-age=31536000; samesite=lax`;
    if (zone && zone !== own && isStored()) location.reload();
  }
}

// An action stays on the page, so that a row's button moves no other row and a lost answer can be asked for again.
document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.matches(".action")) return;
  event.preventDefault();
  const row = form.closest("tr") ?? (message.contains(form) ? document.getElementById(message.dataset.row) : null);
  const busy = row ?? form;
  if (busy.ariaBusy) return;
  busy.ariaBusy = "true";
  await send(copyOf(form), row);
  setTimeout(() => (busy.ariaBusy = null), 1000); // The focus stays, so Enter could be pressed twice.
});

async function send(form, row) {
  const waiting = setTimeout(() => tell("note", "Waiting for the server…"), 1000);
  const { type, status, page } = await post(form);
  clearTimeout(waiting);
  const problem = page?.getElementById("problem")?.textContent;
  message.dataset.row = row?.id ?? "";
  if (type === "opaqueredirect") location.replace(wayBack.href);
  else if (!status || status >= 500) tell("warning", problem ?? NO_ANSWER, form);
  else if (problem || status === 403) tell("warning", problem ?? "Your account may not do that, so nothing was changed.");
  else if (page.querySelector("#message p")) shielding(() => showAnswer(page, row));
  else document.body.appendChild(Object.assign(form, { hidden: true })).submit(); // A question or a sign-in needs the window.
}

async function post(form) {
  try {
    const body = new URLSearchParams(new FormData(form));
    const response = await fetch(form.action, { method: "POST", body, redirect: wayBack ? "manual" : "follow", signal: AbortSignal.timeout(PATIENCE) });
    return { type: response.type, status: response.status, page: await parse(response) };
  } catch {
    return {};
  }
}

function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

// The very same request, whatever an update does to the original.
function copyOf(form) {
  const fields = [...form.querySelectorAll("input")].map((field) => field.cloneNode());
  return element("form", { className: "action", method: "post", action: form.action }, ...fields, element("button", {}, "Try again"));
}

function tell(tone, text, ...form) {
  shielding(() => message.replaceChildren(element("div", { className: `message ${tone}` }, element("p", {}, text), ...form)));
}

function showAnswer(page, row) {
  message.replaceChildren(...page.getElementById("message").children);
  if (!row || hasOtherZone(page)) return show(page, null);
  const buttons = () => [...row.querySelectorAll("button")];
  const focused = buttons().indexOf(document.activeElement);
  const isGone = !page.getElementById(row.id);
  keepingFocus(() => patchRows([row], page));
  if (focused >= 0) (isGone ? message.querySelector("button") : buttons()[focused])?.focus({ preventScroll: true });
  if (!isGone) return;
  if (row.contains(document.activeElement)) Object.assign(row, { tabIndex: -1 }).focus({ preventScroll: true });
  for (const button of buttons()) button.disabled = true;
}

addEventListener("unseen", () => tell("note", "Nothing was done: that button has taken the place of what you pressed before. Press it again if you mean it."));

const closeMessage = () => shielding(() => message.replaceChildren());
message.addEventListener("click", ({ target }) => target.closest("button") || getSelection().toString() || closeMessage());
addEventListener("keydown", ({ key }) => key === "Escape" && closeMessage());

// After a question, however it was answered, the list is where it was left.
const place = `hookcron scroll ${location.pathname}${location.search}`;
addEventListener("pagehide", () => sessionStorage.setItem(place, scrollY));
addEventListener("load", () => {
  const top = sessionStorage.getItem(place);
  if (top !== null && (message.children.length || location.hash)) shielding(() => scrollTo(0, top));
});
addEventListener("pageshow", () => document.querySelectorAll("[aria-busy]").forEach((each) => (each.ariaBusy = null)));

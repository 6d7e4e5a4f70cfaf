// Conveniences only: every page and button works without scripts.
import { keepingFocus, parse, patchRows } from "./patching.js";
import { ignorePresses } from "./updates.js";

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

// A row's button changes that row and the message, and nothing else, so nothing moves under the pointer.
document.addEventListener("submit", async (event) => {
  const form = event.target;
  if (!form.closest("tr[id], #message")) return;
  event.preventDefault();
  const row = form.closest("tr") || document.getElementById(form.closest("#message").dataset.row);
  if (form.ariaBusy || row?.ariaBusy) return;
  const busy = row || form;
  busy.ariaBusy = "true";
  const page = await post(form);
  // A question, a sign-in page or an error needs the whole window. No action happens twice, so it can be sent again.
  if (!page?.querySelector("#message p")) return form.submit();
  const message = document.getElementById("message");
  message.replaceChildren(...page.getElementById("message").children);
  message.dataset.row = row?.id ?? "";
  if (row) showOutcome(row, page);
  ignorePresses(busy);
});

async function post(form) {
  try {
    const response = await fetch(form.action, { method: "POST", body: new URLSearchParams(new FormData(form)) });
    return response.ok ? await parse(response) : null;
  } catch {
    return null;
  }
}

function showOutcome(row, page) {
  const buttons = () => [...row.querySelectorAll("button")];
  const focused = buttons().indexOf(document.activeElement);
  const isGone = !page.getElementById(row.id);
  keepingFocus(() => patchRows([row], page));
  if (focused >= 0) (isGone ? document.querySelector("#message button") : buttons()[focused])?.focus({ preventScroll: true });
  if (!isGone) return;
  if (row.contains(document.activeElement)) Object.assign(row, { tabIndex: -1 }).focus({ preventScroll: true });
  for (const button of buttons()) button.disabled = true;
}

// After a button that loads a page, such as the answer to a question, the list is where it was left.
addEventListener("pagehide", () => sessionStorage.setItem(`scroll ${location.pathname}${location.search}`, scrollY));
addEventListener("load", () => {
  const top = sessionStorage.getItem(`scroll ${location.pathname}${location.search}`);
  if (top !== null && document.querySelector("#message p")) scrollTo(0, top);
});
addEventListener("pageshow", () => document.querySelectorAll("[aria-busy]").forEach((each) => (each.ariaBusy = null)));

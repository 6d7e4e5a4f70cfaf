// Conveniences only: every page and button works without this script.
"use strict";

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
  if (row) update(row, page.getElementById(row.id));
  setTimeout(() => (busy.ariaBusy = null), event.submitter?.matches(":focus-visible") ? 0 : 1000);
});

async function post(form) {
  try {
    const response = await fetch(form.action, { method: "POST", body: new URLSearchParams(new FormData(form)) });
    return response.ok ? new DOMParser().parseFromString(await response.text(), "text/html") : null;
  } catch {
    return null;
  }
}

// A row that has gone, or would change its height, stays as it was and is greyed out.
function update(row, fresh) {
  const table = row.closest("table");
  if (getComputedStyle(table).display === "table" && !table.style.tableLayout) {
    const heads = [...table.tHead.rows[0].cells].map((cell) => [cell, cell.getBoundingClientRect().width]);
    for (const [cell, width] of heads) cell.style.width = `${width}px`;
    table.style.tableLayout = "fixed";
  }
  const { height } = row.getBoundingClientRect();
  const buttons = () => [...row.querySelectorAll("button")];
  const focused = buttons().indexOf(document.activeElement);
  const old = [...row.cells];
  row.style.height = `${height}px`;
  if (fresh) {
    row.replaceChildren(...fresh.cells);
    if (row.getBoundingClientRect().height > height + 0.5) {
      row.replaceChildren(...old.slice(0, -1), row.lastElementChild);
      row.classList.add("stale");
    } else row.classList.remove("stale");
  } else {
    row.classList.add("stale");
    for (const button of buttons()) button.disabled = true;
  }
  if (focused >= 0) (fresh ? buttons()[focused] : document.querySelector("#message button"))?.focus({ preventScroll: true });
}

// After a button that loads a page, such as the answer to a question, the list is where it was left.
addEventListener("pagehide", () => sessionStorage.setItem(`scroll ${location.pathname}${location.search}`, scrollY));
addEventListener("load", () => {
  const top = sessionStorage.getItem(`scroll ${location.pathname}${location.search}`);
  if (top !== null && document.querySelector("#message p")) scrollTo(0, top);
});
addEventListener("pageshow", () => document.querySelectorAll("[aria-busy]").forEach((each) => (each.ariaBusy = null)));

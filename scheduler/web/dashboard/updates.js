// Asks for the page again every few seconds. Each is an ordinary request, so the server keeps nothing in between.
import { keepingFocus, outputBeingRead, parse, patch, patchAround } from "./patching.js";
import { shielding } from "./presses.js";

const REST = 20; // times as long as the last answer took, so a tab uses at most a twentieth of a server thread
const LONGEST_WAIT = 60_000; // also for an answer
const interval = 1000 * document.body.dataset.updateSeconds;
const main = document.querySelector("main");
const toggle = document.getElementById("live");
const notice = document.getElementById("notice");
let timer, request, leftOut;
let failures = 0;
let hasEnded = !interval;

function schedule(wait) {
  clearTimeout(timer);
  request?.abort();
  if (!hasEnded && !document.hidden && toggle.ariaPressed === "true") timer = setTimeout(update, wait);
}

async function update() {
  // An action is under way.
  if (document.querySelector("[aria-busy]")) return schedule(interval);
  const started = performance.now();
  const rest = () => Math.max(interval, REST * (performance.now() - started));
  const own = (request = new AbortController());
  const deadline = setTimeout(() => own.abort("late"), LONGEST_WAIT);
  let response, page;
  try {
    response = await fetch(location.href, { headers: { "Hookcron-Update": "1" }, redirect: "manual", signal: own.signal });
    page = response.ok ? await parse(response) : null;
  } catch {
    if (own.signal.aborted && own.signal.reason !== "late") return;
  } finally {
    clearTimeout(deadline);
    request = null;
  }
  if (page?.body.dataset.updateSeconds) {
    failures = 0;
    schedule(rest());
    show(page, anchor());
  } else if (response?.type === "opaqueredirect" || [401, 403].includes(response?.status)) {
    end("Not updating: your session has ended.", "Sign in");
  } else if (page || response?.status === 404) {
    end("This page no longer updates.", "Reload");
  } else {
    say(`Not updating: ${response?.status === 503 ? "the store is unavailable" : "no answer from the server"}.`, "Reload");
    schedule(Math.min(Math.max(rest(), interval * 2 ** ++failures), LONGEST_WAIT));
  }
}

// What must stay in its place. Nobody knows where a finger is about to land, so on a touch screen any list must.
function anchor() {
  const pointedAt = main.querySelector(":is(table, .timeline, a, button):hover");
  return outputBeingRead() ?? pointedAt ?? (matchMedia("(hover: none)").matches ? main.querySelector("table") : null);
}

// Another tab may have changed the zone. A page must not mix two, so it then changes whole.
export const hasOtherZone = (page) => page.getElementById("zone").textContent !== document.getElementById("zone").textContent;

export function show(page, fixed) {
  const whole = fixed && !hasOtherZone(page) ? page.cloneNode(true) : null;
  shielding(() => {
    leftOut = null;
    keepingFocus(() => {
      if (!whole) patch(main, page.querySelector("main"));
      else if (patchAround(fixed, page)) leftOut = whole;
    });
    for (const part of ["#zone", "footer"]) patch(document.querySelector(part), page.querySelector(part));
    say(leftOut ? "More has changed." : "", "Show");
  });
}

function end(text, label) {
  hasEnded = true;
  toggle.ariaPressed = "false";
  toggle.disabled = true;
  say(text, label);
}

function say(text, label = "") {
  if (label !== "Show") leftOut = null;
  const [words, button] = notice.children;
  if (words.textContent !== text) [words.textContent, button.textContent] = [text, label];
  if (!text && button === document.activeElement) toggle.focus({ preventScroll: true });
  notice.hidden = !text;
}

if (interval) {
  toggle.classList.remove("unused");
  toggle.addEventListener("click", () => {
    toggle.ariaPressed = String(toggle.ariaPressed !== "true");
    schedule(0);
  });
  notice.lastElementChild.addEventListener("click", () => (leftOut ? show(leftOut, null) : location.reload()));
  document.addEventListener("visibilitychange", () => schedule(0));
  // An update from before the action would undo what its answer shows.
  addEventListener("submit", () => {
    if (leftOut) shielding(() => say(""));
    schedule(interval);
  });
  schedule(interval);
}

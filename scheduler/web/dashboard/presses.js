// No press hits what the person has not seen. A button that has just appeared, moved, changed or been uncovered takes
// no press for a second, and a second press in one spot counts only if it meets the same control as the first.

const ACTION = "form.action button";
const UNSEEN = 1000; // as in the style sheet, which shields the buttons of a page that has just loaded
const RESTING = 60_000; // After this long, a press in the same spot is a new decision.
const JITTER = 8; // pixels that a mouse may drift between two clicks

const shield = (button) => button.animate({ pointerEvents: ["none", "none"] }, UNSEEN);
const overlap = (a, b) => a.left <= b.right && b.left <= a.right && a.top <= b.bottom && b.top <= a.bottom;

// Every change to the page goes through here.
export function shielding(change) {
  const before = looks();
  change();
  for (const [button, { meaning, box }] of looks()) {
    const old = before.get(button);
    if (old?.meaning !== meaning || Math.hypot(box.x - old.box.x, box.y - old.box.y) > 2) shield(button);
  }
}

function looks() {
  const floating = [...document.querySelectorAll("#message > *, #notice:not([hidden])")];
  const boxes = new Map(floating.map((each) => [each, each.getBoundingClientRect()]));
  const look = (button) => {
    const box = button.getBoundingClientRect();
    const isCovered = floating.some((each) => !each.contains(button) && overlap(box, boxes.get(each)));
    return { box, meaning: [button.form.action, button.textContent, button.disabled, isCovered].join() };
  };
  return new Map([...document.querySelectorAll(ACTION)].map((button) => [button, look(button)]));
}

// The last press outlives the page, since it may have loaded another.
let last = JSON.parse(sessionStorage.getItem("hookcron press"));
const remember = (press) => sessionStorage.setItem("hookcron press", JSON.stringify((last = press)));

// Pause and Resume are the two faces of one control.
const nameOf = (control) => (control.matches(".toggle") ? control.form.action.split("?")[1] : (control.ariaLabel ?? control.textContent));

function judge(event) {
  const control = event.target.closest("a, button, #message > *");
  if (!control || !event.detail) return; // The keyboard presses what has the focus, wherever that is.
  const { clientX: x, clientY: y } = event;
  const press = { name: nameOf(control), box: control.getBoundingClientRect().toJSON(), x, y, at: Date.now() };
  const metAnother = last && last.name !== press.name && overlap(last.box, new DOMRect(x, y));
  const age = metAnother ? press.at - last.at : Infinity;
  if (age >= UNSEEN) remember(press);
  if (age >= (control.matches(ACTION) ? RESTING : UNSEEN)) return;
  event.preventDefault();
  event.stopPropagation();
  if (age < UNSEEN) return;
  shield(control);
  control.dispatchEvent(new Event("unseen", { bubbles: true }));
}

addEventListener("click", judge, true);
addEventListener("pointermove", ({ pointerType, clientX, clientY }) => {
  if (last && pointerType === "mouse" && Math.hypot(clientX - last.x, clientY - last.y) > JITTER) remember(null);
});
// A finger that starts to scroll cancels its pointer.
for (const type of ["wheel", "pointercancel", "keydown"]) addEventListener(type, () => last && remember(null), { passive: true });
addEventListener("pageshow", ({ persisted }) => persisted && document.querySelectorAll(ACTION).forEach(shield));

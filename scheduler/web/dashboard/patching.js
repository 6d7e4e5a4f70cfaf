// Makes the page like a newer copy of itself. Nodes are changed in place, so focus, selection and scrolling last.

export const parse = async (response) => new DOMParser().parseFromString(await response.text(), "text/html");
const heightOf = (element) => element.getBoundingClientRect().height;
const hasFocus = (node) => node.contains(document.activeElement);
// A button is never turned into another, since it may have the focus.
const keyOf = (node) => node.id || node.nodeName + (node.nodeName === "FORM" ? node.textContent.trim() : "");

export function patch(node, fresh) {
  if (node.isEqualNode(fresh) || node.id === "search") return;
  if (node instanceof CharacterData) {
    if (fresh.data.startsWith(node.data)) node.appendData(fresh.data.slice(node.length));
    else node.data = fresh.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open" && name !== "tabindex") node.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  patchChildren(node, fresh);
}

function patchChildren(parent, fresh) {
  const unused = new Map();
  for (const node of parent.childNodes) (unused.get(keyOf(node)) ?? unused.set(keyOf(node), []).get(keyOf(node))).push(node);
  const wanted = [...fresh.childNodes].map((child) => {
    const node = unused.get(keyOf(child))?.shift();
    if (node) patch(node, child);
    return node ?? child;
  });
  for (const node of [...unused.values()].flat()) {
    if (node.nodeName !== "TR" || !hasFocus(node)) node.remove();
    else {
      node.classList.add("stale");
      wanted.splice([...parent.childNodes].indexOf(node), 0, node);
    }
  }
  // A node that is moved loses the focus, so the others move around that one.
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next || hasFocus(node)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

// No row comes, goes or changes its size. One that has gone stays as it was and is greyed out. One that would grow
// shows its new state, without the details that do not fit.
export function patchRows(rows, page) {
  if (!rows.length) return;
  fixColumns(rows[0].closest("table"));
  const before = rows.map((row) => ({ row, height: heightOf(row), filled: [...row.cells].map(contentHeight) }));
  for (const { row, height } of before) {
    const fresh = page.getElementById(row.id);
    row.style.setProperty("--held", `${height}px`);
    row.className = fresh ? "" : "stale";
    if (fresh) patchChildren(row, fresh);
  }
  // In rounds, since each measurement after a change lays the page out again.
  for (const detail of [...Array(6).fill("small, .progress"), ".actions"]) {
    const tall = before.filter(({ row, height }) => heightOf(row) > height + 0.5);
    const grown = tall.flatMap(({ row, filled }) => [...row.cells].filter((cell, n) => contentHeight(cell) > filled[n] + 0.5));
    for (const { row } of tall) row.classList.add("abridged");
    for (const cell of grown) [...cell.children].findLast((child) => child.matches(detail))?.remove();
  }
}

function contentHeight(cell) {
  const range = new Range();
  range.selectNodeContents(cell);
  return heightOf(range);
}

function fixColumns(table) {
  if (getComputedStyle(table).display !== "table" || table.style.tableLayout) return;
  const heads = [...table.tHead.rows[0].cells].map((cell) => [cell, cell.getBoundingClientRect().width]);
  for (const [cell, width] of heads) cell.style.width = `${width}px`;
  table.style.tableLayout = "fixed";
}

// Its box is upside down, so that it stays at its end as it grows. There its scrollTop is 0.
export function outputBeingRead() {
  const output = document.getElementById("output");
  const selection = getSelection();
  return output && (output.scrollTop < -2 || (!selection.isCollapsed && output.contains(selection.anchorNode))) ? output : null;
}

// Changes the rows and the parts, but leaves `anchor` where it is. Returns whether anything was left out.
export function patchAround(anchor, page) {
  const main = document.querySelector("main");
  const ids = (root) => [...root.querySelectorAll("main :is(tr[id], .part)")].map((each) => each.id).join();
  let isPartial = ids(document) !== ids(page);
  for (const part of main.querySelectorAll(".part")) {
    const fresh = page.getElementById(part.id);
    if (!fresh) continue;
    if (part.querySelector(":is(a, button):hover") || part.contains(outputBeingRead())) {
      isPartial ||= part.textContent !== fresh.textContent;
      continue;
    }
    const height = heightOf(part);
    patch(part, fresh);
    if (heightOf(part) !== height && part.getBoundingClientRect().top < anchor.getBoundingClientRect().bottom) {
      isPartial ||= heightOf(part) > height;
      Object.assign(part.style, { height: `${height}px`, overflow: "clip" });
    }
  }
  patchRows([...main.querySelectorAll("tr[id]")], page);
  return isPartial || main.querySelector(".stale, .abridged") !== null;
}

// If the focused control goes, what held it takes the focus, so that Tab goes on from there.
export function keepingFocus(change) {
  const path = [];
  for (let node = document.activeElement; node; node = node.parentElement) path.push(node);
  change();
  if (path[0].isConnected && document.activeElement === path[0]) return;
  const heir = path.find((node) => node.isConnected && node.matches("a, button, tr, main"));
  if (heir?.tabIndex < 0) heir.tabIndex = -1;
  heir?.focus({ preventScroll: true });
}

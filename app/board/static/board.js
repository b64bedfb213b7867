// Fetches this page again and merges in what changed, so that scroll position and focus stay where they are.
"use strict";

const GIVE_UP_MS = 8000;
const FORMATS = {
  clock: new Intl.DateTimeFormat(undefined, { timeStyle: "short", hourCycle: "h23" }),
  day: new Intl.DateTimeFormat(undefined, { day: "numeric", month: "short" }),
  date: new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" }),
};
const page = document.getElementById("page");

function showTimes(root) {
  for (const [name, format] of Object.entries(FORMATS)) {
    for (const element of root.querySelectorAll(`[data-${name}]`)) {
      element.textContent = format.format(Number(element.dataset[name]));
    }
  }
}

function merge(shown, wanted) {
  if (shown.isEqualNode(wanted)) return;
  if (shown.nodeName !== wanted.nodeName || shown.nodeType !== Node.ELEMENT_NODE) {
    shown.replaceWith(wanted);
    return;
  }
  for (const name of shown.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  mergeChildren(shown, [...wanted.childNodes]);
}

// A link moves with its operation, so that it never turns into another's under a finger.
function mergeChildren(parent, wanted) {
  const key = (node) => node?.dataset?.key;
  const keyed = new Map([...parent.children].filter(key).map((node) => [key(node), node]));
  let there = parent.firstChild;
  for (const node of wanted) {
    const match = key(node) ? keyed.get(key(node)) : key(there) ? null : there;
    if (match && match === there) there = there.nextSibling;
    else parent.insertBefore(match ?? node, there);
    if (match) merge(match, node);
  }
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function setLost(lost) {
  document.getElementById("lost").hidden = !lost;
  document.body.classList.toggle("lost", lost);
  if (!lost) document.getElementById("updated").textContent = FORMATS.date.format(Date.now());
}

async function refresh() {
  try {
    // Built from its parts, because fetch refuses an address that holds a password.
    const address = location.origin + location.pathname + location.search;
    const response = await fetch(address, { signal: AbortSignal.timeout(GIVE_UP_MS) });
    const next = new DOMParser().parseFromString(await response.text(), "text/html");
    const wanted = next.getElementById("page");
    if (!wanted) throw new Error(`the board answered ${response.status}`);
    showTimes(wanted);
    merge(page, wanted);
    document.title = next.title;
    setLost(false);
  } catch {
    setLost(true);
  }
  setTimeout(refresh, Number(page.dataset.every));
}

showTimes(page);
setLost(false);
setTimeout(refresh, Number(page.dataset.every));

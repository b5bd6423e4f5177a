// Fetches the page again periodically, and changes only what differs. So focus, selections and choices survive.

const BUSY_MS = 1500;
const QUIET_MS = 3000;
const TIMEOUT_MS = 6000;
const fitted = new WeakSet();
let isChanging = Boolean(document.querySelector("[data-goes-on]"));

function localizeTimes(page) {
  for (const time of page.querySelectorAll("time")) {
    time.textContent = new Date(time.dateTime).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  }
}

// A report's height changes with the window's width, and as its samples are unfolded or filtered.
function keepFitted(frame) {
  const body = frame.contentDocument?.body;
  if (!body?.children.length) return;
  body.classList.add("framed");
  const root = body.parentElement;
  new ResizeObserver(() => (frame.style.height = `${root.offsetHeight + 2}px`)).observe(root);
}

function fitFrames() {
  for (const frame of document.querySelectorAll("iframe")) {
    if (fitted.has(frame)) continue;
    fitted.add(frame);
    frame.addEventListener("load", () => keepFitted(frame));
    keepFitted(frame);
  }
}

function morph(node, fresh) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== fresh.data) node.data = fresh.data;
  } else if (!node.matches("iframe")) {
    for (const { name } of [...node.attributes]) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
    morphChildren(node, fresh);
  }
}

// An element with an id keeps its identity wherever others are added or removed. It is never moved, which would blur it.
function morphChildren(parent, fresh) {
  const ids = new Set([...fresh.children].map((child) => child.id));
  for (const child of [...parent.children]) if (child.id && !ids.has(child.id)) child.remove();
  const left = [...parent.childNodes];
  for (const wanted of [...fresh.childNodes]) {
    const place = wanted.id ? left.findIndex((node) => node.id === wanted.id) : left[0]?.id ? -1 : 0;
    if (left[place]?.nodeName === wanted.nodeName) {
      for (const passed of left.splice(0, place)) passed.remove();
      morph(left.shift(), wanted);
    } else {
      parent.insertBefore(wanted, left[0] ?? null);
    }
  }
  for (const node of left) node.remove();
}

// While somebody reads the log, lines are only added to it, so that nothing moves.
function followLog(log, fresh) {
  const isAtEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 4;
  const isSelected = !getSelection().isCollapsed && getSelection().containsNode(log, true);
  if (log.dataset.log !== fresh.dataset.log || log.querySelector("#log-empty") || (isAtEnd && !isSelected)) {
    morph(log, fresh);
    log.scrollTop = log.scrollHeight;
    return;
  }
  const added = [...fresh.children].filter((chunk) => !document.getElementById(chunk.id));
  if (added.length === fresh.children.length) log.append("… lines are left out here …\n");
  log.append(...added);
}

function countChoices() {
  for (const form of document.querySelectorAll("[data-chooses]")) {
    const chosen = form.querySelectorAll("[name=job]:checked").length;
    const advice = ["Choose two evaluations.", "Choose one more.", "The older one is A."][chosen] ?? "Choose only two.";
    const hint = form.querySelector(".choosing span");
    form.querySelector(".choosing button").disabled = chosen !== 2;
    if (hint.textContent !== advice) hint.textContent = advice;
  }
}

// The page that the service then shows says why. Until it comes, nothing of this one may stay.
function startAgain() {
  document.body.replaceChildren();
  location.reload();
}

async function refresh(isWhole = isChanging) {
  const address = location.href;
  const reply = await fetch(isWhole ? address : document.body.dataset.watch, { signal: AbortSignal.timeout(TIMEOUT_MS) });
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
  const outage = fresh.querySelector("#outage:has(*)");
  if (reply.status >= 500 && !outage) throw new Error(reply.statusText);
  document.getElementById("offline").hidden = true;
  if (reply.status >= 500) return morph(document.getElementById("outage"), outage);
  const isAnother = fresh.body.dataset.caller !== document.body.dataset.caller;
  if ([401, 403, 404].includes(reply.status) || isAnother || document.querySelector("[data-reloads]")) return startAgain();
  if (address !== location.href) return;
  localizeTimes(fresh);
  for (const part of document.querySelectorAll("[data-live]")) {
    const same = fresh.getElementById(part.id);
    if (same) ("log" in part.dataset ? followLog : morph)(part, same);
  }
  if (isWhole) isChanging = Boolean(fresh.querySelector("[data-goes-on]"));
  fitFrames();
  countChoices();
}

function showOffline() {
  document.getElementById("offline")?.removeAttribute("hidden");
}

async function keepFresh() {
  while (isChanging || document.body.dataset.watch) {
    await new Promise((resolve) => setTimeout(resolve, isChanging ? BUSY_MS : QUIET_MS));
    if (!document.hidden) await refresh().catch(showOffline);
  }
}

// A browser may keep the page in memory for Back, in spite of no-store. By then its token may have been revoked.
addEventListener("pagehide", ({ persisted }) => persisted && document.body.replaceChildren());
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());
addEventListener("popstate", () => location.reload());
addEventListener("change", ({ target }) => {
  countChoices();
  if (target.matches("[data-submits] [type=checkbox]")) target.form.submit();
  // The page stays, since the arrow keys change a choice at each step.
  if (target.matches("[data-at-once] :is(select, [type=checkbox])")) {
    history.pushState(null, "", `?${new URLSearchParams(new FormData(target.form))}`);
    refresh(true).catch(showOffline);
  }
});
addEventListener("submit", (event) => {
  if (!event.target.dataset.ask) return;
  if (!confirm(event.target.dataset.ask)) return event.preventDefault();
  document.querySelector("#summary .state").textContent = "cancelling";
});
localizeTimes(document);
fitFrames();
countChoices();
document.getElementById("log")?.scrollTo(0, Number.MAX_SAFE_INTEGER);
keepFresh();

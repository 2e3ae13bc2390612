"use strict";

const KEYS = { arrowleft: "left", a: "left", arrowright: "right", d: "right", t: "tie", s: "skip" };
const SAVED = { left: "Last choice: left.", right: "Last choice: right.", tie: "Last choice: tie.", skip: "Skipped." };
const byId = (id) => document.getElementById(id);

let shown = null; // the id of the pair on the page
let sending = false;
let choices = 0; // a poll that began before the latest choice is out of date

// Whatever a model wrote enters the page through textContent only.
function block(className, textContent) {
  return Object.assign(document.createElement("div"), { className, textContent, dir: "auto" });
}

function fill(id, messages, title) {
  const blocks = messages.flatMap(({ role, text }) => [block("role", role || title), block("text", text)]);
  byId(id).replaceChildren(...blocks);
}

function show(pair, notice) {
  byId("notice").textContent = notice;
  byId("pair").hidden = byId("choices").hidden = !pair;
  document.title = pair ? "● Which is better?" : "Which is better?";
  if (pair && pair.id !== shown) {
    fill("prompt", pair.prompt, "Prompt");
    fill("left", pair.left, "Answer");
    fill("right", pair.right, "Answer");
    scrollTo(0, 0);
  }
  shown = pair ? pair.id : null;
}

function render({ pair, done, total, given }, notice = "") {
  byId("count").textContent = (pair ? `Pair ${done + 1} of ${total} · ` : "") + `${given} judged`;
  byId("progress").value = total ? done / total : 0;
  if (!pair) show(null, "Waiting for more pairs. They will appear here.");
  else if (pair.id !== shown || notice) show(pair, notice);
}

function disconnected() {
  show(null, "The run has ended or stopped. If you start it again, open the new address that it prints.");
}

async function choose(choice) {
  if (!shown || sending) return;
  sending = true;
  choices++;
  try {
    const response = await fetch("label", { method: "POST", body: JSON.stringify({ id: shown, choice }) });
    const refusal = response.status === 409 ? "That pair had been judged already." : "That could not be saved.";
    render(await response.json(), response.ok ? SAVED[choice] : refusal);
  } catch {
    disconnected();
  }
  sending = false;
}

async function poll() {
  const before = choices;
  if (!sending) {
    const state = await fetch("state").then((response) => response.json()).catch(() => null);
    if (choices === before) state ? render(state) : disconnected();
  }
  setTimeout(poll, shown ? 1000 : 250);
}

addEventListener("keydown", (event) => {
  const choice = KEYS[event.key.toLowerCase()];
  if (!choice || event.ctrlKey || event.metaKey || event.altKey || event.shiftKey) return;
  event.preventDefault();
  if (!event.repeat) choose(choice); // a held key must not label pairs that nobody has read
});
for (const button of document.querySelectorAll("button")) {
  button.addEventListener("click", (event) => {
    if (event.detail) button.blur(); // or the space bar, meant to scroll, would press it again
    choose(button.dataset.choice);
  });
}
poll();

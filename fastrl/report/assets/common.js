// The data, and what every part of the page uses. Text enters the page through `append` alone.
"use strict";

const $ = (id) => document.getElementById(id);
const report = JSON.parse($("data").textContent);
const runs = report.runs.map((run, index) => ({
  ...run,
  curves: new Map(run.curves),
  settings: new Map(run.settings),
  colour: index < 8 ? `var(--run${index})` : `oklch(0.66 0.14 ${(index * 137.5) % 360})`,
  visible: true,
}));
const visibleRuns = () => runs.filter((run) => run.visible);
const present = (children) => children.flat(2).filter((child) => child != null && child !== false);
const unique = (values) => [...new Set(values)];
const sum = (values) => values.reduce((total, value) => total + value, 0);
const extent = (values) => values.reduce(([a, b], x) => [Math.min(a, x), Math.max(b, x)], [Infinity, -Infinity]);
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const percent = (share) => `${(100 * share).toFixed(1)}%`;

// el("td.wide", "text", child)
function el(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes.filter(Boolean));
  return fill(node, ...children);
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of present(children)) node.append(child);
  return node;
}

function styled(node, properties) {
  for (const [name, value] of Object.entries(properties)) node.style.setProperty(name, value);
  return node;
}

const dot = (colour) => styled(el("i.dot"), { background: colour });
const runName = (run) => el("span.run", dot(run.colour), run.name);

function figure(value, digits = 3) {
  if (value == null) return "–";
  const size = Math.abs(value);
  if (size && (size < 1e-3 || size >= 1e9)) return value.toExponential(digits - 1).replace(/\.?0+e/, "e");
  if (size >= 10 ** digits) return Math.round(value).toLocaleString("en");
  return String(Number(value.toPrecision(digits)));
}

function duration(seconds) {
  if (seconds == null) return "–";
  const units = [[3600, "h", 5400], [60, "min", 120], [1, "s", 1]];
  const [size, unit] = units.find(([, , from]) => seconds >= from) ?? [1e-3, "ms"];
  return `${figure(seconds / size)} ${unit}`;
}

function showTip(event, title, rows) {
  const tip = fill($("tip"), el("b", title), rows.map(([name, value]) => el("div", el("span", name), el("span", value))));
  tip.hidden = false;
  const place = (at, size, room) => `${Math.max(4, at + 16 + size < room ? at + 16 : at - 16 - size)}px`;
  styled(tip, {
    left: place(event.clientX, tip.offsetWidth, innerWidth),
    top: place(event.clientY, tip.offsetHeight, innerHeight),
  });
}

function hideTip() {
  $("tip").hidden = true;
}

function nearest(values, target) {
  return values.reduce((best, x, i) => (Math.abs(x - target) < Math.abs(values[best] - target) ? i : best), 0);
}

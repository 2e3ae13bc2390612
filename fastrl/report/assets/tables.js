// The runs side by side: their results, their time and their settings.

const PHASES = new Map([
  ["rollout", ["Rollout (sampling and scoring)", "var(--rollout)"]],
  ["sampling", ["Sampling", "var(--rollout)"]],
  ["scoring", ["Scoring", "var(--scoring)"]],
  ["update", ["Update", "var(--update)"]],
]);
const IN_PHASES = ["step_seconds", "rollout_seconds", "scoring_seconds"];

function fillTable(table, heads, rows) {
  const body = rows.map((cells) => el("tr", cells.map((cell) => el("td", cell))));
  fill(table, el("thead", el("tr", heads.map((head) => el("th", head)))), el("tbody", body));
}

const change = (from, to) => el("span", el("span.muted", `${from} → `), el("b", to));

// From the first tenth of a curve to its last, as one step is noisy.
function trend(run, name) {
  const y = run.curves.get(name)?.y;
  if (!y) return null;
  const n = Math.ceil(y.length / 10);
  return change(figure(sum(y.slice(0, n)) / n), figure(sum(y.slice(-n)) / n));
}

function heldOut(run) {
  const curve = run.curves.get("eval");
  if (!curve) return null;
  const last = percent(curve.y.at(-1));
  const both = curve.x[0] === 0 ? change(percent(curve.y[0]), last) : el("b", last);
  return el("span", both, run.evalMetric === "win_rate" && el("small", " win rate"));
}

function drawSummary(onToggle) {
  const setting = (run, ...names) => {
    const title = names.map((name) => run.settings.get(name)).find(Boolean);
    return title && Object.assign(el("span", title.length > 36 ? title.replace(/.*\/(?=.)/, "…/") : title), { title });
  };
  const toggle = (run) => {
    const onchange = () => {
      run.visible = !run.visible;
      onToggle();
    };
    const box = Object.assign(el("input"), { type: "checkbox", checked: true, onchange });
    return el("label.run", styled(box, { "accent-color": run.colour }), el("b", run.name));
  };
  const steps = (run) =>
    el("span", figure(run.steps, 9), !run.finished && [" ", el("span.badge.warn", "unfinished")]);
  const columns = [
    ["Run", toggle],
    ["Model", (run) => setting(run, "model")],
    ["Task", (run) => setting(run, "env", "agent", "data")],
    ["Method", (run) => setting(run, "algorithm", "command")],
    ["Steps", steps],
    ["Held out", heldOut],
    ["Reward", (run) => trend(run, "reward")],
    ["Loss", (run) => (run.curves.has("reward") ? null : trend(run, "loss"))],
    ["Length", (run) => trend(run, "length")],
    ["Time in steps", (run) => duration(run.curves.get("step_seconds")?.total)],
  ].filter(([, cell]) => runs.some(cell));
  const rows = runs.map((run) => columns.map(([, cell]) => cell(run) ?? "–"));
  fillTable($("summary"), columns.map(([head]) => head), rows);
  fill($("notes"), runs.map((run) => run.notes.map((note) => el("li", `${run.name}: ${note}.`))));
}

function drawTime() {
  const timed = visibleRuns().filter((run) => run.curves.get("step_seconds")?.total > 0);
  const longest = Math.max(...timed.map((run) => run.curves.get("step_seconds").mean));
  const bar = (parts) => {
    const pieces = parts.map(({ title, colour, seconds, share }) => {
      const text = `${duration(seconds)} · ${Math.round(100 * share)}%`;
      const piece = el("div", seconds / longest > 0.12 && text);
      piece.onpointermove = (event) => showTip(event, title, [["A step", text]]);
      piece.onpointerleave = hideTip;
      return styled(piece, { width: `${Math.min(100, (100 * seconds) / longest)}%`, background: colour });
    });
    return el("div.bar", pieces);
  };
  const rows = timed.map((run) => {
    const step = run.curves.get("step_seconds");
    const part = (title, colour, total) => {
      const share = total / step.total;
      return { title, colour, share, seconds: share * step.mean };
    };
    const phases = run.phases.map(([name, total]) => part(...PHASES.get(name), total));
    // Nothing says which phase these lie in, if any, so each has a bar of its own.
    const others = [...run.curves]
      .filter(([name]) => name.endsWith("_seconds") && !IN_PHASES.includes(name))
      .map(([name, curve]) => part(name, "var(--other)", curve.total))
      .flatMap((other) => [el("small.other", other.title), bar([other]), el("small", duration(other.seconds))]);
    return [runName(run), bar(phases), el("b", duration(step.mean)), ...others];
  });
  fill($("phases"), rows.length ? rows : el("p.empty", "No step has been timed."));
  const used = [...PHASES].filter(([name]) => timed.some((run) => run.phases.some(([own]) => own === name)));
  fill($("phase-key"), used.map(([, [title, colour]]) => el("span", dot(colour), title)));
}

function drawSettings() {
  const shown = visibleRuns();
  const names = unique(shown.flatMap((run) => [...run.settings.keys()]));
  const differing = names.filter((name) => unique(shown.map((run) => run.settings.get(name))).length > 1);
  const all = $("all-settings").checked || shown.length < 2;
  $("all-settings").parentNode.hidden = shown.length < 2;
  fill($("settings-note"), shown.length > 1 && `${differing.length} of ${names.length} differ`);
  const rows = (all ? names : differing).map((name) => [
    el(differing.includes(name) ? "b" : "span", name),
    ...shown.map((run) => el("code", run.settings.get(name) ?? "–")),
  ]);
  fillTable($("settings-table"), ["Setting", ...shown.map(runName)], rows);
}

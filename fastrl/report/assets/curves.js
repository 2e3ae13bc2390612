// The grid of charts.

// The title and unit of each chart that is there from the start: for RL, and then for other training.
const USUAL = new Map([
  ["reward", ["Reward", "mean of a step"]],
  ["eval", ["Held out", unique(runs.map((run) => run.evalMetric.replace("_", " ")).filter(Boolean)).join(", ")]],
  ["length", ["Length", "sampled tokens an episode"]],
  ["entropy", ["Entropy", "nats a token"]],
  ["kl", ["KL", "to the starting model, nats a token"]],
  ["sampler_gap", ["Sampler/learner mismatch", "nats"]],
  ["routing_mismatch", ["Routing mismatch", "share of choices"]],
]);
const TITLES = new Map([
  ...USUAL,
  ["loss", ["Loss", ""]],
  ["accuracy", ["Accuracy", "on each batch"]],
  ["eval/loss", ["Held-out loss", ""]],
  ["grad_norm", ["Gradient norm", "before clipping"]],
]);
const metricNames = unique(runs.flatMap((run) => [...run.curves.keys()])).sort();
const isHeldOut = (name) => name === "eval" || name.startsWith("eval/");
const charts = new Map(firstCharts().map((name) => [name, { log: false }]));

function firstCharts() {
  const samples = (run) => run.curves.has("entropy");
  // Where RL has not measured one of the usual ones, its card says so.
  const names = [...(runs.every(samples) ? USUAL : TITLES).keys()];
  return names.filter((name) => metricNames.includes(name) || (USUAL.has(name) && runs.some(samples)));
}

function chartCard(name, chart) {
  const [title, unit] = TITLES.get(name) ?? [name, ""];
  const button = (text, label, act) => {
    const onclick = () => {
      act();
      drawCurves();
    };
    return Object.assign(el("button", text), { title: label, ariaLabel: label, onclick });
  };
  const log = button("log", "Logarithmic scale", () => (chart.log = !chart.log));
  log.ariaPressed = chart.log;
  const close = button("×", "Remove this chart", () => charts.delete(name));
  chart.box = el("div.plot");
  const card = el("figure.card", el("figcaption", el("h3", title), el("small", unit), log, close), chart.box);
  card.dataset.metric = name;
  return card;
}

function plot(name, chart) {
  const decay = isHeldOut(name) ? 0 : Number($("smoothing").value);
  const lines = visibleRuns()
    .filter((run) => run.curves.has(name))
    .map((run) => {
      const { x, y } = run.curves.get(name);
      return { run, x, y, trend: decay && y.length > 15 ? smoothed(y, decay) : y };
    });
  if (!lines.length) {
    const why = { kl: "Not measured: it needs a kl_coef above 0.", eval: "No held-out evaluation is logged." };
    chart.mark = null;
    return fill(chart.box, el("p.empty", Object.hasOwn(why, name) ? why[name] : "Not logged."));
  }
  chart.mark = drawChart(chart.box, lines, {
    log: chart.log,
    format: (value, digits = 4) => (name === "eval" ? `${figure(100 * value, digits)}%` : figure(value, digits)),
    onHover: (step) => charts.forEach((each) => each.mark?.(step)),
    onPick: browseStep,
  });
}

const plotAll = () => charts.forEach((chart, name) => plot(name, chart));

function drawCurves() {
  fill($("charts"), [...charts].map(([name, chart]) => chartCard(name, chart)));
  const others = metricNames.filter((name) => !charts.has(name)).map((name) => new Option(name, name));
  fill($("add-metric"), new Option("Add a metric…", ""), others);
  const widest = extent(visibleRuns().flatMap((run) => [...run.curves.values()].map((curve) => curve.width)))[1];
  fill(
    $("curves-note"),
    "By step",
    widest > 1 && `; a point is the mean of up to ${widest} steps`,
    runs.some((run) => run.episodes.length) && ". Click a step to read its episodes",
  );
  plotAll();
}

function setUpCurves() {
  $("smoothing").oninput = plotAll;
  addEventListener("resize", plotAll);
  $("add-metric").onchange = (event) => {
    charts.set(event.target.value, { log: false });
    drawCurves();
  };
}

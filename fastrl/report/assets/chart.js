// One line chart, as SVG.

const MARGIN = { left: 50, right: 16, top: 10, bottom: 24 };

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return fill(node, ...children);
}

// Exponential weights on both sides of each point, so the curve does not lag.
function smoothed(values, decay) {
  const sweep = (xs) => {
    let total = 0;
    return xs.map((x) => (total = total * decay + x));
  };
  const spread = (xs) => {
    const after = sweep([...xs].reverse()).reverse();
    return sweep(xs).map((before, i) => before + after[i] - xs[i]);
  };
  const weights = spread(values.map(() => 1));
  return spread(values).map((total, i) => total / weights[i]);
}

// Round numbers that enclose a range.
function ticks(low, high, wanted, smallest = 0) {
  if (high - low <= 1e-9 * Math.abs(high)) {
    const pad = Math.abs(high) / 10 || 1;
    [low, high] = [low && low - pad, high + pad];
  }
  const rough = Math.max((high - low) / wanted, smallest, 1e-300);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999) * power;
  const first = Math.floor(low / gap + 1e-9);
  return Array.from({ length: Math.ceil(high / gap - 1e-9) - first + 1 }, (_, i) => (first + i) * gap);
}

// `lines` are {run, x, y, trend}. Returns `mark(step)`, which points at a step or, given null, at none.
function drawChart(box, lines, { log, format, onHover, onPick }) {
  const [width, height] = [box.clientWidth, box.clientHeight];
  const [right, bottom] = [width - MARGIN.right, height - MARGIN.bottom];
  const warp = log ? Math.log10 : (value) => value;
  const drawable = (value) => Number.isFinite(warp(value));
  const values = lines.flatMap((line) => line.y).filter(drawable).map(warp);
  if (!values.length) {
    fill(box, el("p.empty", "No value is above 0."));
    return () => {};
  }
  const lastStep = Math.max(1, ...lines.map((line) => line.run.steps));
  const levels = ticks(...extent(values), 4.5, log ? 1 : 0);
  const x = (step) => MARGIN.left + ((right - MARGIN.left) * step) / lastStep;
  const level = (at) => bottom - ((bottom - MARGIN.top) * (at - levels[0])) / (levels.at(-1) - levels[0]);
  const y = (value) => level(warp(value));
  const points = (line, ys) => line.x.flatMap((step, i) => (drawable(ys[i]) ? [[x(step), y(ys[i])]] : []));
  const path = (line, ys, kind) =>
    styled(shape("polyline", { class: kind, points: points(line, ys).flat().map((n) => n.toFixed(1)).join(" ") }), {
      stroke: line.run.colour,
    });
  const circle = (line, [cx, cy], r) => styled(shape("circle", { cx, cy, r }), { fill: line.run.colour });

  const cursor = shape("g", {});
  const svg = shape(
    "svg",
    { width, height, role: "img" },
    levels.map((at) => [
      shape("line", { class: "grid", x1: MARGIN.left, x2: right, y1: level(at), y2: level(at) }),
      shape("text", { class: "level", x: MARGIN.left - 8, y: level(at) + 4 }, format(log ? 10 ** at : at)),
    ]),
    ticks(0, lastStep, width / 70, 1)
      .filter((step) => step <= lastStep)
      .map((step) => shape("text", { class: "step", x: x(step), y: height - 6 }, figure(step))),
    lines.map((line) => line.trend !== line.y && path(line, line.y, "raw")),
    lines.map((line) => path(line, line.trend, line.x.length > 2 ? "trend" : "trend ends")),
    lines.map((line) => line.x.length <= 15 && points(line, line.trend).map((at) => circle(line, at, 3))),
    cursor,
  );
  fill(box, svg);

  const steps = unique(lines.flatMap((line) => line.x));
  const stepAt = (event) => {
    const share = (event.clientX - svg.getBoundingClientRect().left - MARGIN.left) / (right - MARGIN.left);
    return steps[nearest(steps, share * lastStep)];
  };
  const near = (step) =>
    lines.filter((line) => step <= line.run.steps).map((line) => [line, nearest(line.x, step)]);
  svg.onpointermove = (event) => {
    const step = stepAt(event);
    onHover(step);
    const rows = near(step).map(([line, i]) => {
      const where = line.x[i] !== step && el("small", `at ${figure(line.x[i], 9)}`);
      const trend = line.trend !== line.y && el("small", `smoothed ${format(line.trend[i], 3)}`);
      return [runName(line.run), [where, trend, format(line.y[i])]];
    });
    showTip(event, `Step ${figure(step, 9)}`, rows);
  };
  svg.onpointerleave = () => {
    onHover(null);
    hideTip();
  };
  svg.onclick = (event) => onPick(stepAt(event));
  return (step) => {
    if (step === null || step > lastStep) return fill(cursor);
    const marked = near(step).filter(([line, i]) => drawable(line.trend[i]));
    fill(
      cursor,
      shape("line", { class: "cursor", x1: x(step), x2: x(step), y1: MARGIN.top, y2: bottom }),
      marked.map(([line, i]) => circle(line, [x(line.x[i]), y(line.trend[i])], 4)),
    );
  };
}

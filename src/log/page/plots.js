// The line plots. A curve has the lists step, mean, least and most.

// A plot's second curve is dashed. One that no run has a curve for is left out.
const PLOTS = [
  { title: "Training loss", curves: ["loss"], logarithmic: true },
  { title: "Validation loss", curves: ["valid_loss", "ema_valid_loss"], logarithmic: true },
  { title: "Training accuracy", curves: ["accuracy"] },
  { title: "Validation accuracy", curves: ["valid_accuracy", "ema_valid_accuracy"] },
  { title: "Learning rate", curves: ["lr"], floor: 0 },
  { title: "Gradient norm", curves: ["grad_norm"], logarithmic: true, floor: 0 },
  { title: "Throughput", unit: "tokens/s", curves: ["tokens_per_s"], floor: 0 },
  { title: "Dropped", unit: "% of choices", curves: ["dropped_percent"], floor: 0 },
  { title: "Dropped", unit: "choices", curves: ["dropped"], floor: 0 },
  { title: "Balance loss", curves: ["balance_loss"], logarithmic: true },
  { title: "Router z loss", curves: ["z_loss"], logarithmic: true },
  { title: "Busiest expert", unit: "even shares", curves: ["busiest"], floor: 1 },
  { title: "Dead experts", curves: ["dead"], floor: 0 },
];
const FRAME = { width: 340, height: 180, left: 48, right: 324, top: 8, bottom: 160 };

function roundTicks(low, high, leastGap = 0) {
  const rough = Math.max((high - low) / 6, leastGap);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = [1, 2, 5, 10].find((factor) => factor * power >= rough) * power;
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, i) => (first + i) * gap);
}

function powerTicks(low, high) {
  const [first, last] = [low, high].map((value) => Math.floor(Math.log10(value)));
  const stride = Math.ceil((last - first + 1) / 6);
  const factors = last - first > 2 ? [1] : [1, 2, 5];
  const ticks = [];
  for (let power = first; power <= last; power += stride) {
    ticks.push(...factors.map((factor) => factor * 10 ** power));
  }
  const inside = ticks.filter((tick) => tick >= low && tick <= high);
  return inside.length > 2 ? inside : roundTicks(low, high);
}

// Gives `at`, from a value to its place, and `ticks`.
function valueAxis(lines, floor, logarithmic) {
  let low = logarithmic ? Infinity : (floor ?? Infinity);
  let high = -Infinity;
  for (const point of lines.flatMap((line) => line.points)) {
    for (const value of [point.least, point.mean, point.most]) {
      if (value > 0 || !logarithmic) [low, high] = [Math.min(low, value), Math.max(high, value)];
    }
  }
  if (low > high) return valueAxis(lines, floor, false);
  if (high - low <= Math.abs(high) * 1e-6) {
    [low, high] = low === floor ? [low, low + 1] : [low - Math.abs(low) / 10, high + (Math.abs(high) / 10 || 1)];
  }
  const bend = logarithmic ? (value) => Math.log(Math.max(value, low)) : (value) => value;
  const share = (value) => (bend(value) - bend(low)) / (bend(high) - bend(low));
  return {
    at: (value) => FRAME.bottom - share(value) * (FRAME.bottom - FRAME.top),
    ticks: logarithmic ? powerTicks(low, high) : roundTicks(low, high),
  };
}

function drawAxes(x, y) {
  const rule = (x1, x2, y1, y2) => shape("line", { class: "rule", x1, x2, y1, y2 });
  const label = (value, place, anchor) =>
    shape("text", { ...place, "text-anchor": anchor }, brief(value, 7));
  return [
    ...y.ticks.map((tick) => rule(FRAME.left, FRAME.right, y.at(tick), y.at(tick))),
    ...x.ticks.map((tick) => rule(x.at(tick), x.at(tick), FRAME.top, FRAME.bottom)),
    ...y.ticks.map((tick) => label(tick, { x: FRAME.left - 5, y: y.at(tick) + 4 }, "end")),
    ...x.ticks.map((tick) => label(tick, { x: x.at(tick), y: FRAME.height - 5 }, "middle")),
    shape("text", { x: 0, y: FRAME.height - 5 }, "step"),
  ];
}

function drawLine({ run, points, dashed }, x, y) {
  const trace = (kind, some) =>
    some.map((point) => `${x.at(point.step).toFixed(1)},${y.at(point[kind]).toFixed(1)}`).join(" ");
  const outline = `${trace("most", points)} ${trace("least", [...points].reverse())}`;
  const dot = (point) =>
    shape("circle", { cx: x.at(point.step), cy: y.at(point.mean), r: 2.3, fill: run.colour });
  return [
    shape("polygon", { class: "band", points: outline, fill: run.colour, stroke: run.colour }),
    shape("polyline", {
      class: "line",
      points: trace("mean", points),
      stroke: run.colour,
      "stroke-dasharray": dashed ? "5 3" : "none",
    }),
    ...(points.length <= 30 ? points.map(dot) : []),
  ];
}

function describePoint({ run, points, dashed }, step) {
  const distance = (point) => Math.abs(point.step - step);
  const near = points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
  const spread = near.least < near.most ? ` (${brief(near.least)} to ${brief(near.most)})` : "";
  const whose = `${run.path}${dashed ? ", weight average" : ""}`;
  return [swatch(run.colour), brief(near.mean, 5), faint(`${spread} at step ${whole(near.step)}, ${whose}`)];
}

function followPointer(picture, lines, x) {
  const cursor = shape("line", { class: "cursor", y1: FRAME.top, y2: FRAME.bottom });
  picture.onpointermove = (event) => {
    const box = picture.getBoundingClientRect();
    const place = ((event.clientX - box.left) / box.width) * FRAME.width;
    picture.append(filled(cursor, { x1: place, x2: place }, []));
    showTip(event, lines.map((line) => describePoint(line, x.stepAt(place))));
  };
  picture.onpointerleave = () => {
    cursor.remove();
    hideTip();
  };
}

function linesOf(plot, runs, from) {
  const pointsOf = ({ step, mean, least, most }) =>
    step.map((at, i) => ({ step: at, mean: mean[i], least: least[i], most: most[i] }));
  const lineOf = (run, name, index) => ({
    run,
    dashed: index > 0,
    points: name in run.curves ? pointsOf(run.curves[name]).filter((point) => point.step >= from) : [],
  });
  const lines = runs.flatMap((run) => plot.curves.map((name, index) => lineOf(run, name, index)));
  return lines.filter((line) => line.points.length);
}

function drawPlots(runs, from, logarithmic) {
  const to = Math.max(from + 1, ...runs.map((run) => run.step));
  const pixels = (FRAME.right - FRAME.left) / (to - from);
  const x = {
    at: (step) => FRAME.left + (step - from) * pixels,
    stepAt: (place) => from + (place - FRAME.left) / pixels,
    ticks: roundTicks(from, to, 1),
  };
  return PLOTS.flatMap((plot) => {
    const lines = linesOf(plot, runs, from);
    if (!lines.length) return [];
    const y = valueAxis(lines, plot.floor, logarithmic && plot.logarithmic);
    const box = `0 0 ${FRAME.width} ${FRAME.height}`;
    const picture = shape("svg", { viewBox: box, role: "img", "aria-label": `${plot.title} by step` });
    picture.append(...drawAxes(x, y), ...lines.flatMap((line) => drawLine(line, x, y)));
    followPointer(picture, lines, x);
    const unit = lines.some((line) => line.dashed) ? "dashed: weight average" : plot.unit;
    const caption = element("figcaption", {}, plot.title, ...(unit ? [" ", faint(unit)] : []));
    return [element("figure", {}, caption, picture)];
  });
}


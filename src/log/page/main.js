// The page as a whole: the table of runs, the warnings, the settings and the controls.

// The first six are Okabe and Ito's, which those who are colour-blind can tell apart.
const COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7b4fc9", "#8c6d31"];

function prepare(run, index) {
  run.colour = COLOURS[index] ?? `hsl(${(index * 137.5) % 360} 60% 50%)`;
  run.toggle = element("input", { type: "checkbox", checked: "" });
  const { dropped, choices, balance_loss: balance } = run.curves;
  if (balance?.most.every((value) => value === 0)) delete run.curves.balance_loss; // it is turned off
  if (dropped && choices && dropped.step.length === choices.step.length) {
    const percent = (counts) => counts.map((count, i) => (100 * count) / (choices.mean[i] || 1));
    const [mean, least, most] = [dropped.mean, dropped.least, dropped.most].map(percent);
    run.curves.dropped_percent = { step: dropped.step, mean, least, most };
    delete run.curves.dropped;
  }
  return run;
}

const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));

function fillSummary(runs) {
  const shown = (value, digits) => (value === null ? "–" : brief(value, digits));
  const cellsOf = (run) => [
    element("label", {}, run.toggle, swatch(run.colour), run.path),
    whole(run.step),
    shown(run.loss, 5),
    shown(run.valid_loss, 5),
    shown(run.tokens || null, 3),
    shown(run.tokens_per_s, 3),
  ];
  const head = row("th", ["Run", "Step", "Last loss", "Last validation", "Tokens", "Tokens/s"]);
  byId("summary").append(head, ...runs.map((run) => row("td", cellsOf(run))));
}

function warningsOf(run) {
  const warnings = [];
  const dead = run.dead_experts;
  if (!("loss" in run.curves) && !run.step) warnings.push("no step has been logged yet.");
  if (dead.length) {
    const layers = [...new Set(dead.map(([layer]) => layer))];
    warnings.push(
      `${dead.length} dead expert${dead.length > 1 ? "s" : ""} in layer${layers.length > 1 ? "s" : ""} ` +
      `${layers.join(", ")}, with under 1% of an even share in ` +
      `${stepsOf({ from: run.judged_from, to: run.judged_to })}.`);
  }
  if (run.skipped) warnings.push(`${whole(run.skipped)} of the updates had to be skipped.`);
  if (run.bad_lines) {
    warnings.push(
      `passed over ${whole(run.bad_lines)} of the log's lines, from line ${whole(run.first_bad_line)} on, ` +
      "that are damaged or out of order.");
  }
  return warnings.map((text) => element("p", { class: "warning" }, element("b", {}, run.path), `: ${text}`));
}

// Of several runs, only those that differ.
function fillSettings(runs) {
  const known = runs.filter((run) => run.settings);
  const written = (value) => (typeof value === "string" ? value : (JSON.stringify(value) ?? "–"));
  const names = [...new Set(known.flatMap((run) => Object.keys(run.settings)))].sort();
  const rows = names
    .map((name) => [name, ...known.map((run) => written(run.settings[name]))])
    .filter(([, ...values]) => known.length === 1 || new Set(values).size > 1);
  const box = byId("settings");
  box.hidden = !rows.length;
  box.firstChild.textContent = known.length > 1 ? `Settings that differ (${rows.length})` : "Settings";
  const head = row("th", ["", ...known.map((run) => run.path)]);
  box.querySelector("table").append(head, ...rows.map((cells) => row("td", cells)));
}

function redraw(runs) {
  const from = Number(byId("start").value);
  const chosen = runs.filter((run) => run.toggle.checked);
  byId("start-shown").value = whole(from);
  byId("plots").replaceChildren(...drawPlots(chosen, from, byId("logarithmic").checked));
  for (const run of runs) {
    if (run.loads) run.loads.hidden = !run.toggle.checked;
  }
}

function main() {
  const runs = JSON.parse(byId("runs").textContent).map(prepare);
  document.title = `${runs.map((run) => run.path).join(", ")} - moiety report`;
  fillSummary(runs);
  byId("warnings").append(...runs.flatMap(warningsOf));
  fillSettings(runs);
  for (const run of runs.filter(({ frames }) => frames.length)) {
    run.loads = byId("loads").appendChild(drawLoads(run));
  }
  const isBinned = ({ curves: { loss } }) => loss?.least.some((least, i) => least < loss.most[i]);
  byId("binned").hidden = !runs.some(isBinned);
  byId("start").max = Math.max(0, ...runs.map((run) => run.step - 1));
  for (const control of [byId("start"), byId("logarithmic"), ...runs.map((run) => run.toggle)]) {
    control.oninput = () => redraw(runs);
  }
  redraw(runs);
}

main();

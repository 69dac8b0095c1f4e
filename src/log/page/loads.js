// The heat maps of the experts' loads. A share is in hundredths of an even one.

const DEAD = [0, 0, 0];
const STARVED = [24, 92, 173];
const EVEN = [238, 238, 234];
const CROWDED = [203, 24, 29];

// The colours are at their fullest at an eighth of an even share, and at `fullest` even shares.
function colourOf(share, fullest) {
  if (share === 0) return DEAD;
  const doublings = Math.log2(share / 100);
  const depth = Math.min(1, doublings < 0 ? -doublings / 3 : doublings / Math.log2(fullest));
  return (doublings < 0 ? STARVED : CROWDED).map((far, i) => EVEN[i] + depth * (far - EVEN[i]));
}

function paint(canvas, fullest, shareAt) {
  const context = canvas.getContext("2d");
  const image = context.createImageData(canvas.width, canvas.height);
  for (let row = 0, at = 0; row < canvas.height; row++) {
    for (let column = 0; column < canvas.width; column++, at += 4) {
      image.data.set(colourOf(shareAt(column, row), fullest), at);
      image.data[at + 3] = 255;
    }
  }
  context.putImageData(image, 0, 0);
}

function cellAt(event) {
  const canvas = event.target;
  const box = canvas.getBoundingClientRect();
  const index = (share, count) => Math.max(0, Math.min(count - 1, Math.floor(share * count)));
  return {
    column: index((event.clientX - box.left) / box.width, canvas.width),
    row: index((event.clientY - box.top) / box.height, canvas.height),
  };
}

const stepsOf = ({ from, to }) => (from === to ? `step ${whole(from)}` : `steps ${whole(from)} to ${whole(to)}`);

function showCell(event, run, frame, layer, expert) {
  const share = frame.shares[layer][expert];
  const load = share ? `${brief(share / 100)} of an even share` : "under 1% of an even share";
  showTip(event, [[`layer ${run.layers[layer]}, expert ${expert}: ${load}`], [faint(stepsOf(frame))]]);
}

// A canvas for each layer, with a pixel for each cell.
function layerRows(layers, width, height, shownHeight, what) {
  const canvases = layers.map((layer) => {
    const label = { role: "img", "aria-label": `layer ${layer}: ${what}` };
    const canvas = element("canvas", { width, height, style: `height: ${shownHeight}px`, ...label });
    canvas.onpointerleave = hideTip;
    return canvas;
  });
  const cells = canvases.flatMap((canvas, i) => [element("span", {}, `layer ${layers[i]}`), canvas]);
  return { canvases, box: element("div", { class: "scrolls" }, element("div", { class: "rows" }, ...cells)) };
}

const ends = (...texts) => element("div", { class: "ends" }, ...texts.map((text) => element("span", {}, text)));

function drawScale(fullest) {
  const marks = [[0, "under 1%"], [12.5, "1/8"], [50, "1/2"], [100, "even"], [200, "2"]];
  if (fullest > 2) marks.push([100 * fullest, `${fullest} or more`]);
  const keys = marks.flatMap(([share, text]) => [swatch(`rgb(${colourOf(share, fullest)})`), text]);
  return element("p", { class: "scale" }, "An expert's tokens, in even shares:", ...keys);
}

function drawLoads(run) {
  const { frames } = run;
  const [layers, experts] = [frames[0].shares.length, frames[0].shares[0].length];
  const fullest = Math.max(2, Math.min(4, experts));
  const bandHeight = experts * Math.max(1, Math.floor(Math.max(24, Math.min(64, 320 / layers)) / experts));
  const grid = layerRows(run.layers, experts, 1, Math.max(11, Math.min(bandHeight, 320 / layers)), "load by expert");
  const bands = layerRows(run.layers, frames.length, experts, bandHeight, "each expert's load over time");

  const last = frames.length - 1;
  const slider = element("input", { type: "range", min: 0, max: last, value: last, "aria-label": "steps shown" });
  const when = faint("");
  slider.oninput = () => {
    const frame = frames[slider.value];
    when.textContent = stepsOf(frame);
    grid.canvases.forEach((canvas, layer) => {
      paint(canvas, fullest, (expert) => frame.shares[layer][expert]);
      canvas.onpointermove = (event) => showCell(event, run, frame, layer, cellAt(event).column);
    });
  };
  slider.oninput();
  bands.canvases.forEach((canvas, layer) => {
    paint(canvas, fullest, (index, expert) => frames[index].shares[layer][expert]);
    canvas.onpointermove = (event) => showCell(event, run, frames[cellAt(event).column], layer, cellAt(event).row);
    canvas.onclick = (event) => {
      slider.value = cellAt(event).column;
      slider.oninput();
    };
  });

  const figure = (caption, ...parts) => element("figure", {}, element("figcaption", {}, ...caption), ...parts);
  const maps = element("div", { class: "maps" },
    figure(["Layers by experts ", when], grid.box, ends("expert 0", `expert ${experts - 1}`), slider),
    figure(["Over time ", faint("a row for each expert")], bands.box,
      ends(`step ${whole(frames[0].from)}`, `step ${whole(frames[last].to)}`)));
  const heading = element("h2", {}, "Expert load", swatch(run.colour), run.path);
  return element("section", {}, heading, drawScale(fullest), maps);
}


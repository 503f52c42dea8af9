// Draws the curves, and shows their values under a pointer or a finger. Names reach the page only as text nodes.

const { runs, charts, usage } = JSON.parse(document.getElementById("data").textContent);
const figures = document.querySelectorAll(".chart");
const boxes = [...document.querySelectorAll("#runs input")];
const logarithmic = document.getElementById("logarithmic");
const fitsAll = document.getElementById("fits-all");
const tooltip = document.getElementById("tooltip");

const MARGIN = { left: 56, right: 18, top: 14, bottom: 22 };
const CHARACTER_PIXELS = 7;
const MOST_IN_TOOLTIP = 8;
const MOST_NOTES = 4;
const MOST_DOTS = 40;
const NEAR_PIXELS = 6;

const canDraw = (value) => value !== null && (value > 0 || !logarithmic.checked);
const stepText = (step) => `step ${step.toLocaleString("en")}`;
const ownerOf = (curve) => curve.owner ?? runs[curve.run]; // a node, a GPU or a run
const extent = (values) => [quantile(values, 0), quantile(values, 1)];

function add(parent, tag, attributes, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function addLine(parent, curve, text) {
  const { colour, label } = ownerOf(curve);
  const line = add(parent, "div", {});
  add(line, "span", { class: "key", style: `background: ${colour}` });
  add(line, "b", {}, text);
  if (curve.owner || runs.length > 1) add(line, "bdi", {}, label);
}

function drawAll() {
  [...charts, ...usage].forEach((chart, index) => draw(chart, ...figures[index].querySelectorAll("svg, .notes")));
}

function draw(chart, svg, notes) {
  const curves = chart.curves.filter((curve) => boxes[curve.run]?.checked ?? true);
  const range = chart.unit ? rangeFromZero(curves) : valueRange(curves, chart.mode);
  const [right, bottom] = [svg.clientWidth - MARGIN.right, svg.clientHeight - MARGIN.bottom];
  svg.replaceChildren();
  svg.onpointermove = svg.onpointerdown = null;
  if (!chart.unit) writeNotes(notes, curves, range);
  if (!range) {
    add(svg, "text", { x: MARGIN.left, y: bottom / 2 }, "Nothing to show");
    return;
  }
  const y = axis(range, bottom, MARGIN.top, { isLog: !chart.unit && logarithmic.checked });
  const labels = y.ticks.map((value) => format(value, 9));
  const left = Math.max(MARGIN.left, ...labels.map((label) => 8 + CHARACTER_PIXELS * label.length));
  const steps = extent(curves.flatMap((curve) => curve.steps));
  const mostTicks = Math.min(6, (right - left) / (CHARACTER_PIXELS * (format(steps[1], 3).length + (chart.unit ? 6 : 3))));
  const x = axis(steps, left, right, { smallestTick: 1, mostTicks });
  y.ticks.forEach((value, index) => {
    add(svg, "line", { class: "rule", x1: left, x2: right, y1: y.pixel(value), y2: y.pixel(value) });
    add(svg, "text", { x: left - 6, y: y.pixel(value) + 4, "text-anchor": "end" }, labels[index]);
  });
  for (const step of x.ticks) {
    const label = [format(step, 12), chart.unit].join(" ").trim();
    add(svg, "text", { x: x.pixel(step), y: bottom + 16, "text-anchor": "middle" }, label);
  }
  const [top, height] = [MARGIN.top - 3, bottom - MARGIN.top + 6];
  const plot = add(svg, "svg", { y: top, height, viewBox: `0 ${top} ${svg.clientWidth} ${height}` }); // it clips
  for (const curve of curves.slice().reverse()) { // the best on top
    drawCurve(plot, curve, x, y);
    if (curve.owner) continue;
    drawEvents(svg, runs[curve.run], x, steps, bottom);
    drawFaults(svg, curve, x, range, bottom);
  }
  const dot = add(svg, "circle", { r: 0, class: "pointed" });
  svg.onpointermove = svg.onpointerdown = (event) => showValues(event, svg, dot, curves, x, y, chart.unit);
  svg.onpointerleave = (event) => event.pointerType === "touch" || hideValues();
}

const rangeFromZero = (curves) => [0, quantile(curves.flatMap(({ values }) => values), 1) || 1];

function valueRange(curves, mode) {
  const drawable = curves
    .map(({ run, steps, values }) => ({
      values: values.filter(canDraw),
      healthy: values.filter((value, index) => canDraw(value) && steps[index] < (runs[run].diverged ?? Infinity)),
    }))
    .filter(({ values }) => values.length);
  if (!drawable.length) return null;
  return fitsAll.checked ? extent(drawable.flatMap(({ values }) => values)) : healthyRange(drawable, mode);
}

/** The indices at which a curve goes out of the range. */
function exits({ values }, [low, high]) {
  const isOutside = (value) => canDraw(value) && (value < low || value > high);
  return [...values.keys()].filter((index) => isOutside(values[index]) && !isOutside(values[index - 1] ?? null));
}

function writeNotes(element, curves, range) {
  const notes = curves.flatMap((curve) => {
    const [exit] = range ? exits(curve, range) : [];
    const count = Object.values(curve.gaps).reduce((sum, each) => sum + each, 0);
    const texts = [];
    if (exit !== undefined) {
      const farthest = quantile(curve.values.filter(canDraw), Number(curve.values[exit] > range[1]));
      texts.push(`leaves the axes by ${stepText(curve.steps[exit])}, for ${format(farthest, 2)}`);
    }
    if (count) texts.push(`${count.toLocaleString("en")} not finite, the first at ${stepText(curve.first_gap)}`);
    return texts.length ? [[curve, texts.join("; ")]] : [];
  });
  element.replaceChildren();
  for (const note of notes.slice(0, MOST_NOTES)) addLine(element, ...note);
  if (notes.length > MOST_NOTES) add(element, "div", {}, `and ${notes.length - MOST_NOTES} more`);
}

function drawCurve(plot, curve, x, y) {
  const { run, steps, values } = curve;
  let [line, dots] = ["", ""];
  values.forEach((value, index) => {
    if (!y.has(value)) return;
    const point = `${x.pixel(steps[index]).toFixed(1)} ${y.pixel(value).toFixed(1)}`;
    line += `${y.has(values[index - 1] ?? null) ? "L" : "M"}${point}h0`;
    if (values.length < MOST_DOTS && !curve.is_limit) dots += `M${point}h0`;
  });
  const group = add(plot, "g", { class: "curve", "data-run": run, style: `stroke: ${ownerOf(curve).colour}` });
  add(group, "path", { d: line, class: curve.is_limit ? "limit" : "" });
  add(group, "path", { d: dots, class: "dots" });
}

/** Ticks where values are not finite, with a cross at the first, and an arrow where the curve leaves the axes. */
function drawFaults(svg, curve, x, range, bottom) {
  const style = `stroke: ${runs[curve.run].colour}`;
  if (curve.first_gap !== null) {
    const ticks = Object.keys(curve.gaps).map((index) => `M${x.pixel(curve.steps[index]).toFixed(1)} ${bottom}v5`);
    add(svg, "path", { class: "gaps", style, d: ticks.join("") });
    add(svg, "path", { class: "fault first-gap", style, d: `M${x.pixel(curve.first_gap) - 5} ${bottom - 3}l10 10m0 -10l-10 10` });
  }
  for (const index of exits(curve, range)) {
    const [edge, inwards] = curve.values[index] > range[1] ? [MARGIN.top - 9, 6] : [bottom + 7, -6];
    const d = `M${x.pixel(curve.steps[index]) - 5} ${edge + inwards}l5 ${-inwards}l5 ${inwards}`;
    add(svg, "path", { class: "fault exit", style, d });
  }
}

function drawEvents(svg, { restarts, changes, colour }, x, [first, last], bottom) {
  const inside = (steps) => [...new Set(steps)].filter((step) => step >= first && step <= last).map(x.pixel);
  const upright = (at) => ({ x1: at, x2: at, y1: MARGIN.top, y2: bottom });
  if (runs.length === 1) {
    for (const at of inside(restarts)) add(svg, "line", { class: "restart", ...upright(at) });
  }
  for (const at of inside(changes.map((change) => change.step))) {
    add(svg, "line", { class: "change", style: `stroke: ${colour}`, ...upright(at) });
    add(svg, "path", { d: `M${at} ${MARGIN.top}l-5 -9h10z`, style: `fill: ${colour}` });
  }
}

/** Lists the runs whose points are nearest to the pointer, and the changes of settings beside it. */
function showValues(event, svg, dot, curves, x, y, unit) {
  hideValues();
  const frame = svg.getBoundingClientRect();
  const [left, top] = [event.clientX - frame.left, event.clientY - frame.top];
  const across = (step) => Math.abs(x.pixel(step) - left);
  const height = (value) => Math.max(MARGIN.top, Math.min(frame.height - MARGIN.bottom, y.pixel(value)));
  const points = curves.map((curve) => {
    const { steps, values } = curve;
    const index = steps.reduce((best, step, each) => (across(step) < across(steps[best]) ? each : best), 0);
    const at = y.has(values[index]) ? height(values[index]) : frame.height - MARGIN.bottom;
    return { curve, index, at, distance: Math.hypot(across(steps[index]), at - top) };
  });
  const nearest = points.sort((one, other) => one.distance - other.distance).slice(0, MOST_IN_TOOLTIP);
  const lines = nearest.map(({ curve, index }) => [curve, describe(curve, index, unit)]);
  for (const curve of curves) {
    for (const { step, text } of ownerOf(curve).changes ?? []) {
      if (across(step) <= NEAR_PIXELS) lines.push([curve, `${text} at ${stepText(step)}`]);
    }
  }
  showTooltip(event, frame, lines.slice(0, 2 * MOST_IN_TOOLTIP));
  const [{ curve, index, at }] = nearest;
  const place = { r: 4, cx: x.pixel(curve.steps[index]), cy: at, style: `fill: ${ownerOf(curve).colour}` };
  for (const [name, setting] of Object.entries(place)) dot.setAttribute(name, setting);
  choose(svg, curves.length > 1 ? curve.run : null);
}

function describe({ steps, values, means, gaps }, index, unit) {
  const [value, step] = [values[index], unit ? `${format(steps[index], 4)} ${unit}` : stepText(steps[index])];
  if (!means || value === null) return `${format(value)} at ${step}`;
  return `${format(value)} on average, up to ${step}${gaps[index] ? `, and ${gaps[index]} not finite` : ""}`;
}

/** Beside a pointer. A finger would cover it there, so then it goes above or below the chart. */
function showTooltip({ clientX, clientY, pointerType }, chart, lines) {
  tooltip.replaceChildren();
  for (const line of lines) addLine(tooltip, ...line);
  tooltip.hidden = false;
  tooltip.style.left = "0"; // so that the window's edge does not narrow it
  const { offsetWidth: width, offsetHeight: height } = tooltip;
  const beside = (at, size, room) => (at + 16 + size < room ? at + 16 : at - 16 - size);
  const outside = chart.top > height ? chart.top - height : Math.min(chart.bottom, innerHeight - height);
  tooltip.style.top = `${Math.max(0, pointerType === "touch" ? outside : beside(clientY, height, innerHeight))}px`;
  tooltip.style.left = `${Math.max(0, beside(clientX, width, innerWidth))}px`;
}

function hideValues() {
  tooltip.hidden = true;
  for (const dot of document.querySelectorAll(".pointed")) dot.setAttribute("r", 0);
  for (const chart of document.querySelectorAll("svg.has-chosen")) choose(chart, null);
}

/** Makes one run's curves stand out within `element`. */
function choose(element, run) {
  element.classList.toggle("has-chosen", run !== null);
  for (const copy of element.querySelectorAll(".chosen")) copy.remove();
  for (const curve of element.querySelectorAll(`.curve[data-run="${run}"]`)) {
    curve.parentNode.appendChild(curve.cloneNode(true)).setAttribute("class", "chosen"); // on top of the others
  }
}

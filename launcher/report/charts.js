"use strict";
// Draws the curves, shows their values on hover, and hides runs. Names reach the page only as text nodes.

const { runs, charts } = JSON.parse(document.getElementById("data").textContent);
const pictures = document.querySelectorAll(".chart svg");
const boxes = [...document.querySelectorAll("#runs input")];
const logarithmic = document.getElementById("logarithmic");
const tooltip = document.getElementById("tooltip");

const MARGIN = { left: 56, right: 18, top: 12, bottom: 22 };
const MOST_IN_TOOLTIP = 8;
const MOST_DOTS = 40;
const NEAR_PIXELS = 6;

const isShown = (run) => boxes[run]?.checked ?? true;
const canDraw = (value) => value !== null && (value > 0 || !logarithmic.checked);

function format(value, digits = 5) {
  if (value === null) return "not finite";
  const rounded = Number(value.toPrecision(digits));
  return rounded && (Math.abs(rounded) >= 1e6 || Math.abs(rounded) < 1e-3) ? rounded.toExponential() : String(rounded);
}

function add(parent, tag, attributes, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

/** Maps the range of `values` to the pixels `from` to `to`, and chooses round numbers to label. */
function axis(values, from, to, { isLog = false, smallestTick = 0 } = {}) {
  const warp = isLog ? Math.log10 : (value) => value;
  let low = warp(values.reduce((one, other) => Math.min(one, other)));
  let high = warp(values.reduce((one, other) => Math.max(one, other)));
  if (low === high) {
    const room = smallestTick || Math.abs(low) / 10 || 1;
    [low, high] = [low - room, high + room];
  }
  const ticks = isLog ? roundPowers(low, high) : roundNumbers(low, high, smallestTick);
  return { ticks, pixel: (value) => from + ((warp(value) - low) / (high - low)) * (to - from) };
}

function roundNumbers(low, high, smallestGap) {
  const rough = Math.max((high - low) / 6, smallestGap);
  const power = 10 ** Math.floor(Math.log10(rough));
  const gap = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / gap);
  return Array.from({ length: Math.floor(high / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

function roundPowers(low, high) {
  if (high - low < 1) return roundNumbers(10 ** low, 10 ** high, 0);
  const factors = high - low < 2.5 ? [1, 2, 5] : [1];
  return roundNumbers(Math.floor(low), high, 1)
    .flatMap((power) => factors.map((factor) => factor * 10 ** power))
    .filter((value) => value >= 10 ** low && value <= 10 ** high);
}

function draw(chart, svg) {
  const [right, bottom] = [svg.clientWidth - MARGIN.right, svg.clientHeight - MARGIN.bottom];
  const curves = chart.curves.filter((curve) => isShown(curve.run));
  const values = curves.flatMap((curve) => curve.values.filter(canDraw));
  svg.replaceChildren();
  svg.onpointermove = null;
  if (!values.length) {
    add(svg, "text", { x: MARGIN.left, y: bottom / 2 }, "Nothing to show");
    return;
  }
  const x = axis(curves.flatMap((curve) => curve.steps), MARGIN.left, right, { smallestTick: 1 });
  const y = axis(values, bottom, MARGIN.top, { isLog: logarithmic.checked });
  for (const value of y.ticks) {
    add(svg, "line", { class: "rule", x1: MARGIN.left, x2: right, y1: y.pixel(value), y2: y.pixel(value) });
    add(svg, "text", { x: MARGIN.left - 6, y: y.pixel(value) + 4, "text-anchor": "end" }, format(value, 6));
  }
  for (const step of x.ticks) {
    add(svg, "text", { x: x.pixel(step), y: bottom + 16, "text-anchor": "middle" }, format(step, 12));
  }
  for (const curve of curves.slice().reverse()) { // the best on top
    drawMarks(svg, runs[curve.run], x, right, bottom);
    drawCurve(svg, curve, x, y);
  }
  const dot = add(svg, "circle", { r: 0 });
  svg.onpointermove = (event) => showValues(event, svg, dot, curves, x, y);
  svg.onpointerleave = () => {
    tooltip.hidden = true;
    dot.setAttribute("r", 0);
    choose(svg, null);
  };
}

function drawCurve(svg, { run, steps, values }, x, y) {
  let [line, dots] = ["", ""];
  values.forEach((value, index) => {
    if (!canDraw(value)) return;
    const point = `${x.pixel(steps[index]).toFixed(1)} ${y.pixel(value).toFixed(1)}`;
    line += `${canDraw(values[index - 1] ?? null) ? "L" : "M"}${point}h0`;
    if (values.length < MOST_DOTS) dots += `M${point}h0`;
  });
  const group = add(svg, "g", { class: "curve", "data-run": run, stroke: runs[run].colour });
  add(group, "path", { d: line });
  add(group, "path", { d: dots, class: "dots" });
}

function drawMarks(svg, { restarts, changes, colour }, x, right, bottom) {
  const inside = (steps) => [...new Set(steps)].map(x.pixel).filter((at) => at >= MARGIN.left && at <= right);
  const upright = (at) => ({ x1: at, x2: at, y1: MARGIN.top, y2: bottom });
  if (runs.length === 1) {
    for (const at of inside(restarts)) add(svg, "line", { class: "restart", ...upright(at) });
  }
  for (const at of inside(changes.map((change) => change.step))) {
    add(svg, "line", { class: "change", stroke: colour, ...upright(at) });
    add(svg, "path", { d: `M${at} ${MARGIN.top}l-5 -9h10z`, fill: colour });
  }
}

/** Lists the runs whose points are nearest to the pointer, and the changes of settings beside it. */
function showValues(event, svg, dot, curves, x, y) {
  const frame = svg.getBoundingClientRect();
  const [left, top] = [event.clientX - frame.left, event.clientY - frame.top];
  const across = (step) => Math.abs(x.pixel(step) - left);
  const points = curves.map(({ run, steps, values, means }) => {
    const index = steps.reduce((best, step, each) => (across(step) < across(steps[best]) ? each : best), 0);
    const [step, value] = [steps[index], values[index]];
    const distance = canDraw(value) ? Math.hypot(across(step), y.pixel(value) - top) : Number.MAX_VALUE;
    return { run, step, value, means, distance };
  });
  const nearest = points.sort((one, other) => one.distance - other.distance).slice(0, MOST_IN_TOOLTIP);
  const lines = nearest.map(({ run, step, value, means }) => ({
    run,
    text: `${format(value)} ${means ? "on average, up to" : "at"} step ${step.toLocaleString("en")}`,
  }));
  for (const { run } of curves) {
    for (const { step, text } of runs[run].changes) {
      if (across(step) <= NEAR_PIXELS) lines.push({ run, text: `${text} at step ${step.toLocaleString("en")}` });
    }
  }
  showTooltip(event, lines.slice(0, 2 * MOST_IN_TOOLTIP));
  const [{ run, step, value }] = nearest;
  const place = canDraw(value) ? { r: 4, cx: x.pixel(step), cy: y.pixel(value), fill: runs[run].colour } : { r: 0 };
  for (const [name, setting] of Object.entries(place)) dot.setAttribute(name, setting);
  choose(svg, runs.length > 1 ? run : null);
}

function showTooltip({ clientX, clientY }, lines) {
  tooltip.replaceChildren();
  for (const { run, text } of lines) {
    const line = add(tooltip, "div", {});
    add(line, "span", { class: "key", style: `background: ${runs[run].colour}` });
    add(line, "b", {}, text);
    if (runs.length > 1) add(line, "bdi", {}, runs[run].label);
  }
  tooltip.hidden = false;
  tooltip.style.left = "0"; // so that the window's edge does not narrow it
  const beside = (at, size, room) => `${Math.max(0, at + 16 + size < room ? at + 16 : at - 16 - size)}px`;
  tooltip.style.top = beside(clientY, tooltip.offsetHeight, innerHeight);
  tooltip.style.left = beside(clientX, tooltip.offsetWidth, innerWidth);
}

/** Makes one run's curves stand out within `element`. */
function choose(element, run) {
  element.classList.toggle("has-chosen", run !== null);
  for (const copy of element.querySelectorAll(".chosen")) copy.remove();
  for (const curve of element.querySelectorAll(`.curve[data-run="${run}"]`)) {
    curve.parentNode.appendChild(curve.cloneNode(true)).setAttribute("class", "chosen"); // on top of the others
  }
}

function drawAll() {
  charts.forEach((chart, index) => draw(chart, pictures[index]));
}

function showOnly(isWanted) {
  boxes.forEach((box, run) => (box.checked = isWanted(run, box.closest("tr"))));
  drawAll();
}

boxes.forEach((box, run) => {
  box.onchange = drawAll;
  box.closest("tr").onpointerenter = () => choose(document.body, box.checked ? run : null);
  box.closest("tr").onpointerleave = () => choose(document.body, null);
});
for (const button of document.querySelectorAll("button[data-first]")) {
  button.onclick = () => showOnly((run) => run < Number(button.dataset.first));
}
document.getElementById("filter")?.addEventListener("input", ({ target }) => {
  showOnly((_, row) => row.textContent.toLowerCase().includes(target.value.toLowerCase()));
});
logarithmic?.addEventListener("change", drawAll);
addEventListener("resize", drawAll);
addEventListener("pageshow", drawAll); // by then a reload has restored the boxes

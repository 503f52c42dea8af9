"use strict";
// The range of an axis, and its labels.

// A curve is far off if it lies this many times the usual range beyond that range. A result that is much better than
// the others is what a sweep looks for, so it gets far more room than one that is much worse.
const FAR = { worse: 5, unknown: 1e3, better: 1e6 };

const ascending = (values) => Float64Array.from(values).sort();
const quantile = (values, share) => ascending(values)[Math.floor(share * (values.length - 1))];

function format(value, digits = 5) {
  if (value === null) return "not finite";
  const rounded = Number(value.toPrecision(digits));
  return rounded && (Math.abs(rounded) >= 1e6 || Math.abs(rounded) < 1e-3) ? rounded.toExponential() : String(rounded);
}

/** The lowest and the highest value to show, so that a few far values do not flatten all the others.
 *  A curve's `healthy` values are those from before its run diverged. */
function healthyRange(curves, mode) {
  const side = (best) => (mode ? FAR[mode === best ? "better" : "worse"] : FAR.unknown);
  const negated = (values) => values.map((value) => -value);
  const mirrored = curves.map(({ values, healthy }) => ({ values: negated(values), healthy: negated(healthy) }));
  return ascending([-healthyTop(mirrored, side("min")), healthyTop(curves, side("max"))]);
}

function healthyTop(curves, far) {
  const healthy = curves.map((curve) => curve.healthy).filter((values) => values.length);
  const usual = healthy.length ? healthy : curves.map(({ values }) => values.slice(0, 1));
  const middle = quantile(usual.map((values) => Math.max(values[0], quantile(values, 0.9))), 0.5);
  const bottom = quantile(usual.map((values) => quantile(values, 0.1)), 0.5);
  const room = Math.max(middle - bottom, Math.abs(middle), Math.abs(bottom)) || Infinity;
  const limit = middle + far * room;
  const staying = curves.filter(({ values }) => values.every((value) => value <= limit));
  const shown = staying.length
    ? [...staying.flatMap(({ values }) => values), ...curves.map(({ values }) => values[0])]
    : curves.flatMap(({ values }) => values.filter((value) => value <= middle + room));
  return quantile(shown.filter((value) => value <= limit), 1);
}

/** Maps the range from `low` to `high` to the pixels `from` to `to`, and chooses round numbers to label. */
function axis([lowest, highest], from, to, { isLog = false, smallestTick = 0, mostTicks = 6 } = {}) {
  const warp = isLog ? Math.log10 : (value) => value;
  let [low, high] = [warp(lowest), warp(highest)];
  if (low === high) {
    const room = smallestTick || Math.abs(low) / 10 || 1;
    [low, high] = [low - room, high + room];
  }
  const ticks = isLog ? roundPowers(low, high) : roundNumbers(low, high, smallestTick, mostTicks);
  const share = (value) => Math.max(-100, Math.min(100, (warp(value) - low) / (high - low))); // browsers drop far points
  const has = (value) => value !== null && (value > 0 || !isLog);
  return { ticks, has, pixel: (value) => from + share(value) * (to - from) };
}

function roundNumbers(low, high, smallestGap, most = 6) {
  const rough = Math.max((high - low) / most, smallestGap);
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

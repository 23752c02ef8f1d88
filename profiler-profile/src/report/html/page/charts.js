// The live heap over time, the size-lifetime histogram, and the heat strips of accesses.
import { html, svg } from "./dom.js";
import { bytes, counted, duration } from "./wording.js";

const PLOT = { left: 68, right: 30, top: 12, height: 140, bottom: 22 };
const MIN_PIXELS_BETWEEN_LABELS = { x: 72, y: 24 };

/**
 * An empty chart with its axes. Positions are from 0 to 1, and grow to the right and upwards.
 * @param {number} width
 * @param {string} label
 * @param {[number, string][]} xTicks
 * @param {[number, string][]} yTicks
 */
function plot(width, label, xTicks, yTicks) {
  /** @param {number} share */
  const x = (share) => PLOT.left + share * (width - PLOT.left - PLOT.right);
  /** @param {number} share */
  const y = (share) => PLOT.top + (1 - share) * PLOT.height;
  const chart = svg("svg", { width, height: y(0) + PLOT.bottom, role: "img", "aria-label": label });
  for (const [share, text] of thinned(xTicks, (x(1) - x(0)) / MIN_PIXELS_BETWEEN_LABELS.x)) {
    chart.append(svg("line", { x1: x(share), x2: x(share), y1: y(0), y2: y(0) + 4 }));
    chart.append(svg("text", { x: x(share), y: y(0) + 16, "text-anchor": "middle" }, text));
  }
  for (const [share, text] of thinned(yTicks, PLOT.height / MIN_PIXELS_BETWEEN_LABELS.y)) {
    chart.append(svg("line", { x1: x(0), x2: x(1), y1: y(share), y2: y(share) }));
    chart.append(svg("text", { x: x(0) - 6, y: y(share) + 4, "text-anchor": "end" }, text));
  }
  /**
   * @param {[number, number, number, number]} edges Left, right, bottom and top.
   * @param {string} title
   * @param {import("./dom.js").Attributes} look
   */
  const addBox = ([left, right, bottom, top], title, look) => {
    const place = { x: x(left), y: y(top), width: x(right) - x(left), height: y(bottom) - y(top) };
    chart.append(svg("rect", { ...place, ...look }, svg("title", {}, title)));
  };
  return { chart, x, y, addBox };
}

/**
 * @param {[number, string][]} ticks
 * @param {number} room
 */
function thinned(ticks, room) {
  const every = Math.ceil((ticks.length - 1) / Math.max(room, 1));
  return ticks.filter((_, index) => index % every === 0);
}

/**
 * @param {number} most
 * @param {(amount: number) => string} unit
 * @returns {[number, string][]}
 */
function quarters(most, unit) {
  return [0, 0.25, 0.5, 0.75, 1].map((share) => [share, share ? unit(share * most) : "0"]);
}

/**
 * @param {import("./profile.js").Data["timeline"]} timeline
 * @param {number} width
 */
export function timelineChart(timeline, width) {
  if (!timeline) return html("p", { class: "muted" }, "This profile has no readings over time.");
  const { live_bytes: readings } = timeline;
  const [steps, stepMicroseconds] = [readings.length, timeline.step_ns / 1e3];
  const most = Math.max(...readings, 4);
  const label = `Live heap over ${duration(steps * stepMicroseconds)}, at most ${bytes(Math.max(...readings))}`;
  const times = quarters(steps * stepMicroseconds, duration);
  const { chart, x, y, addBox } = plot(width, label, times, quarters(most, bytes));
  const curve = readings.flatMap((live, step) => [step, step + 1].map((at) => `${x(at / steps)},${y(live / most)}`));
  chart.append(svg("polygon", { class: "area", points: `${x(0)},${y(0)} ${curve.join(" ")} ${x(1)},${y(0)}` }));
  chart.append(svg("polyline", { class: "curve", points: curve.join(" ") }));
  readings.forEach((live, step) => {
    const title = `${bytes(live)} at ${duration(step * stepMicroseconds)}`;
    addBox([step / steps, (step + 1) / steps, 0, 1], title, { class: "step" });
  });
  return chart;
}

/**
 * An axis of power-of-two buckets. Bucket `b` ends just below 2 to the power of `b`.
 * @param {number[]} buckets
 * @param {(amount: number) => string} unit
 */
function bucketAxis(buckets, unit) {
  const first = Math.min(...buckets);
  const count = Math.max(...buckets) + 1 - first;
  /** @param {number} bucket */
  const start = (bucket) => unit(Math.floor(2 ** (bucket - 1)));
  return {
    /** @type {[number, string][]} */
    ticks: Array.from({ length: count + 1 }, (_, index) => [index / count, start(first + index)]),
    /** @type {(bucket: number) => [number, number]} */
    edges: (bucket) => [(bucket - first) / count, (bucket + 1 - first) / count],
    /** @param {number} bucket */
    range: (bucket) => `${start(bucket)} to under ${start(bucket + 1)}`,
  };
}

/**
 * @param {import("./profile.js").Data["size_lifetimes"]} cells
 * @param {number} width
 */
export function sizeLifetimeChart(cells, width) {
  if (!cells.length) return html("p", { class: "muted" }, "This profile has no block with its size and its free.");
  const sizes = bucketAxis(cells.map(([size]) => size), bytes);
  const lifetimes = bucketAxis(cells.map(([, lifetime]) => lifetime), duration);
  const most = Math.max(...cells.map(([, , count]) => count));
  const { chart, addBox } = plot(width, "Freed blocks by lifetime and size", lifetimes.ticks, sizes.ticks);
  for (const [size, lifetime, count] of cells) {
    const title = `${counted(count, "block")} of ${sizes.range(size)}, freed after ${lifetimes.range(lifetime)}`;
    const strength = 0.12 + (0.88 * Math.log1p(count)) / Math.log1p(most);
    addBox([...lifetimes.edges(lifetime), ...sizes.edges(size)], title, { class: "cell", opacity: strength });
  }
  return chart;
}

/**
 * A cell without an access is blank. Any other has a minimum opacity, so that it is visible.
 * @param {number[]} cells
 * @param {string} end
 */
export function heatStrip(cells, end) {
  const most = Math.max(...cells);
  const hit = cells.filter((count) => count > 0).length;
  const label = `Accesses from offset 0 to ${end}: seen in ${hit} of ${counted(cells.length, "part")}`;
  const parts = cells.map((count) => html("i", { style: `opacity: ${count && 0.2 + (0.8 * count) / most}` }));
  return html("div", { class: "strip", role: "img", "aria-label": label, title: label }, ...parts);
}

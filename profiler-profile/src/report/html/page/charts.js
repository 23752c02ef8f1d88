// Draws the charts. Those of the live heap over time and of sizes against lifetimes are here.
import { byId, html, svg } from "./dom.js";
import { memoryChart } from "./memory.js";
import { plot, quarters } from "./plot.js";
import { bytes, counted, duration } from "./wording.js";

/**
 * @param {import("./profile.js").Data["timeline"]} timeline
 * @param {number} width
 */
function timelineChart(timeline, width) {
  if (!timeline) return html("p", { class: "muted" }, "This profile has no readings over time.");
  const { live_bytes: readings } = timeline;
  const [steps, stepMicroseconds] = [readings.length, timeline.step_ns / 1e3];
  const most = Math.max(...readings, 4);
  const label = `Live heap over ${duration(steps * stepMicroseconds)}, at most ${bytes(Math.max(...readings))}`;
  const times = quarters(steps * stepMicroseconds, duration);
  const { chart, figure, x, y, addBox } = plot(width, label, times, quarters(most, bytes));
  const curve = readings.flatMap((live, step) => [step, step + 1].map((at) => `${x(at / steps)},${y(live / most)}`));
  chart.append(svg("polygon", { class: "area", points: `${x(0)},${y(0)} ${curve.join(" ")} ${x(1)},${y(0)}` }));
  chart.append(svg("polyline", { class: "curve", points: curve.join(" ") }));
  readings.forEach((live, step) => {
    const title = `${bytes(live)} at ${duration(step * stepMicroseconds)}`;
    addBox([step / steps, (step + 1) / steps, 0, 1], title, { class: "step" });
  });
  return figure;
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
function sizeLifetimeChart(cells, width) {
  if (!cells.length) return html("p", { class: "muted" }, "This profile has no block with its size and its free.");
  const sizes = bucketAxis(cells.map(([size]) => size), bytes);
  const lifetimes = bucketAxis(cells.map(([, lifetime]) => lifetime), duration);
  const most = Math.max(...cells.map(([, , count]) => count));
  const { figure, addBox } = plot(width, "Freed blocks by lifetime and size", lifetimes.ticks, sizes.ticks);
  for (const [size, lifetime, count] of cells) {
    const title = `${counted(count, "block")} of ${sizes.range(size)}, freed after ${lifetimes.range(lifetime)}`;
    const strength = 0.12 + (0.88 * Math.log1p(count)) / Math.log1p(most);
    addBox([...lifetimes.edges(lifetime), ...sizes.edges(size)], title, { class: "cell", opacity: strength });
  }
  return figure;
}

/** @param {import("./profile.js").Data} data */
export function drawCharts({ memory, timeline, size_lifetimes: cells, chart_notes: notes }) {
  byId("memory-section").hidden = !memory;
  if (memory) {
    const pieces = (memory.sentence || "").split("`");
    byId("memory-growth").replaceChildren(...pieces.map((text, at) => (at % 2 ? html("code", {}, text) : text)));
    byId("memory").replaceChildren(memoryChart(memory, byId("memory").clientWidth, byId("memory-parts")));
  }
  const note = () => html("p", { class: "warning" }, notes.join(" "));
  byId("timeline").replaceChildren(timelineChart(timeline, byId("timeline").clientWidth), note());
  byId("size-lifetimes").replaceChildren(sizeLifetimeChart(cells, byId("size-lifetimes").clientWidth), note());
}

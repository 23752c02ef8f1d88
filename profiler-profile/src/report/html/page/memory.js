// Resident memory over time, with its parts stacked.
import { html, svg } from "./dom.js";
import { plot, quarters } from "./plot.js";
import { bytes, duration } from "./wording.js";

/**
 * @typedef {object} Memory
 * @property {string | null} sentence
 * @property {number[]} times_us
 * @property {{name: string, label: string, values: (number | null)[]}[]} parts
 * @property {number[]} swap
 * @property {(number | null)[]} margins
 */

/**
 * The bytes of the first `count` parts, for each reading.
 * @param {Memory} memory
 * @param {number} count
 */
function stacked({ times_us: times, parts }, count) {
  return times.map((_, at) => parts.slice(0, count).reduce((total, { values }) => total + (values[at] || 0), 0));
}

/**
 * @param {Memory} memory
 * @param {number} width
 * @param {HTMLElement} legend It gives the parts of the reading that is pointed at, and at first of the last.
 */
export function memoryChart(memory, width, legend) {
  const { times_us: times, parts } = memory;
  const resident = stacked(memory, parts.length);
  const [last, most] = [times.length - 1, Math.max(...resident, 4)];
  const end = Math.max(times[last], 1);
  /** @param {number} at */
  const title = (at) => `${bytes(resident[at])} resident at ${duration(times[at])}`;
  /** @param {number} at */
  const explain = (at) => legend.replaceChildren(...legendItems(memory, at));
  explain(last);
  if (last === 0) return html("p", { class: "muted" }, `There is only one reading: ${title(0)}.`);

  const label = `Resident memory by part over ${duration(end)}, at most ${bytes(Math.max(...resident))}`;
  const { chart, figure, x, y, addBox, readout } = plot(width, label, quarters(end, duration), quarters(most, bytes));
  /** @param {number} count */
  const edge = (count) => stacked(memory, count).map((amount, at) => `${x(times[at] / end)},${y(amount / most)}`);
  parts.forEach(({ name }, index) => {
    const points = [...edge(index + 1), ...edge(index).reverse()].join(" ");
    chart.append(svg("polygon", { points, fill: `var(--${name})` }));
  });
  times.forEach((time, at) => {
    const [left, right] = [Math.max(at - 1, 0), Math.min(at + 1, last)].map((it) => (time + times[it]) / 2 / end);
    addBox([left, right, 0, 1], title(at), { class: "step" }, () => explain(at));
  });
  readout.select(last);
  chart.onmouseleave = () => readout.select(last);
  return figure;
}

/**
 * In the order of the stack, from its top.
 * @param {Memory} memory
 * @param {number} at
 */
function legendItems({ parts, swap, margins }, at) {
  /** @type {(swatch: string, label: string, amount: string) => HTMLElement} */
  const item = (swatch, label, amount) => {
    return html("li", {}, html("i", { style: `background: ${swatch}` }), label, " ", html("span", {}, amount));
  };
  const margin = margins[at];
  const items = parts.map(({ name, label, values }) => {
    const value = values[at];
    if (value === null) return item(`var(--${name})`, label, "unknown");
    const error = margin !== null && ["live_heap", "allocator_held"].includes(name) ? ` ± ${bytes(margin)}` : "";
    const about = margin !== null && name === "own_mappings" ? "about " : "";
    return item(`var(--${name})`, label, about + bytes(value) + error);
  });
  return [...items.reverse(), item("none", "in swap, not resident", bytes(swap[at]))];
}

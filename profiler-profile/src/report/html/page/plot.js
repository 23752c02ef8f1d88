// What the charts share: their axes, and a line that reads out one of their boxes.
import { html, svg } from "./dom.js";

const PLOT = { left: 68, right: 30, top: 12, height: 140, bottom: 22 };
const MIN_PIXELS_BETWEEN_LABELS = { x: 72, y: 24 };

/**
 * An empty chart with its axes. Positions are from 0 to 1, and grow to the right and upwards.
 * @param {number} width
 * @param {string} label
 * @param {[number, string][]} xTicks
 * @param {[number, string][]} yTicks
 */
export function plot(width, label, xTicks, yTicks) {
  /** @param {number} share */
  const x = (share) => PLOT.left + share * (width - PLOT.left - PLOT.right);
  /** @param {number} share */
  const y = (share) => PLOT.top + (1 - share) * PLOT.height;
  const chart = svg("svg", { width, height: y(0) + PLOT.bottom, role: "img", "aria-label": label, tabindex: 0 });
  for (const [share, text] of thinned(xTicks, (x(1) - x(0)) / MIN_PIXELS_BETWEEN_LABELS.x)) {
    chart.append(svg("line", { x1: x(share), x2: x(share), y1: y(0), y2: y(0) + 4 }));
    chart.append(svg("text", { x: x(share), y: y(0) + 16, "text-anchor": "middle" }, text));
  }
  for (const [share, text] of thinned(yTicks, PLOT.height / MIN_PIXELS_BETWEEN_LABELS.y)) {
    chart.append(svg("line", { x1: x(0), x2: x(1), y1: y(share), y2: y(share) }));
    chart.append(svg("text", { x: x(0) - 6, y: y(share) + 4, "text-anchor": "end" }, text));
  }
  const readout = new Readout(chart);
  /**
   * @param {[number, number, number, number]} edges Left, right, bottom and top.
   * @param {string} title
   * @param {import("./dom.js").Attributes} look
   */
  const addBox = ([left, right, bottom, top], title, look, onSelect = () => {}) => {
    const place = { x: x(left), y: y(top), width: x(right) - x(left), height: y(bottom) - y(top) };
    const element = chart.appendChild(svg("rect", { ...place, ...look }, svg("title", {}, title)));
    readout.boxes.push({ element, onSelect });
  };
  return { chart, figure: html("div", {}, chart, readout.line), x, y, addBox, readout };
}

/** A line that gives the title of the box that the pointer or the arrow keys have reached. */
class Readout {
  /** @param {SVGElement} chart */
  constructor(chart) {
    this.line = html("p", { class: "readout muted", role: "status" });
    /** @type {{element: SVGElement, onSelect: () => void}[]} */
    this.boxes = [];
    this.at = -1;
    chart.onmouseover = (event) => this.select(this.boxes.findIndex(({ element }) => element === event.target));
    chart.onkeydown = (event) => {
      const { at, boxes } = this;
      /** @type {Record<string, number>} */
      const moves = { ArrowLeft: Math.max(at - 1, 0), ArrowRight: at + 1, Home: 0, End: boxes.length - 1 };
      if (event.key in moves && !event.altKey && !event.metaKey) {
        event.preventDefault();
        this.select(moves[event.key]);
      }
    };
  }

  /** @param {number} at */
  select(at) {
    if (!this.boxes[at]) return;
    this.at = at;
    this.boxes.forEach(({ element }, index) => element.classList.toggle("selected", index === at));
    this.line.textContent = this.boxes[at].element.textContent;
    this.boxes[at].onSelect();
  }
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
export function quarters(most, unit) {
  return [0, 0.25, 0.5, 0.75, 1].map((share) => [share, share ? unit(share * most) : "0"]);
}

// The timeline over a recording's stored snapshots, on which the reader picks a range.
import { byId, inputById, svg } from "./dom.js";
import { plot, quarters } from "./plot.js";
import { bytes, clockTime, duration, signed } from "./wording.js";

/**
 * @typedef {object} HistoryData `history.rs` writes it, and explains its members.
 * @property {number[]} times_ms
 * @property {number[]} resident
 * @property {(string | null)[]} inexact
 * @property {number[][][]} changes
 * @property {import("./profile.js").Data} profile
 *
 * @typedef {[number, number]} Points The indices of a range's first and last snapshot.
 */

/** A time takes more room than the other charts' labels. */
const PIXELS_FOR_A_TIME = 150;

export class Timeline {
  /**
   * @param {HistoryData} data
   * @param {(range: {from: string, to: string}, isSliding: boolean) => void} choose
   */
  constructor(data, choose) {
    this.data = data;
    this.last = data.times_ms.length - 1;
    /** For each measure and context, its value at each point. */
    this.values = data.changes.map((contexts) => contexts.map(runningSums));
    const live = this.values[data.profile.columns.findIndex(({ name }) => name === "live")];
    this.live = data.times_ms.map((_, at) => live.reduce((total, series) => total + series[at], 0));
    /** @type {Points | null} */
    this.range = null;
    this.mark = () => {};
    /** @type {(range: Points | null, isSliding?: boolean) => void} */
    this.choose = (range, isSliding = false) => choose(this.linkTo(range), isSliding);

    const [from, to] = [inputById("history-from"), inputById("history-to")];
    from.max = to.max = String(this.last);
    // A slider that reaches the other pushes it along.
    from.oninput = () => {
      const first = Math.min(from.valueAsNumber, this.last - 1);
      this.choose([first, Math.max(to.valueAsNumber, first + 1)], true);
    };
    to.oninput = () => {
      const last = Math.max(to.valueAsNumber, 1);
      this.choose([Math.min(from.valueAsNumber, last - 1), last], true);
    };
    byId("history-all").onclick = () => this.choose([0, this.last]);
    byId("history-clear").onclick = () => {
      this.choose(null);
      from.focus();
    };
    byId("history-section").onkeydown = ({ key }) => {
      if (key === "Escape") this.choose(null);
    };
  }

  /** @param {Points | null} range */
  linkTo(range) {
    const [from, to] = range ? range.map((at) => new Date(this.data.times_ms[at]).toISOString()) : ["", ""];
    return { from, to };
  }

  /**
   * The latest snapshots at or before a link's times, and a sentence if it names others.
   * @param {{from: string, to: string}} wanted
   * @returns {{range: Points | null, miss: string}}
   */
  find({ from, to }) {
    if (!from && !to) return { range: null, miss: "" };
    const times = this.data.times_ms;
    const wanted = [from ? Date.parse(from) : times[0], to ? Date.parse(to) : times[this.last]];
    const [first, last] = wanted.map((time) => Math.max(times.filter((it) => it <= time).length - 1, 0));
    if (wanted.some(Number.isNaN) || first >= last) {
      return { range: null, miss: "This timeline has no two snapshots for the link's range, so it shows none." };
    }
    const isExact = times[first] === wanted[0] && times[last] === wanted[1];
    const miss = isExact ? "" : "This timeline lacks the link's snapshots, so it shows the nearest.";
    return { range: [first, last], miss };
  }

  /**
   * What grew in a range, in the form of a diff.
   * @param {Points} range
   * @returns {import("./profile.js").Data}
   */
  diff([first, last]) {
    const { profile, times_ms: times, inexact } = this.data;
    const columns = profile.columns.map((column, measure) => {
      const [old, values] = [first, last].map((at) => this.values[measure].map((series) => series[at]));
      return { ...column, values, old_values: old };
    });
    const sides = [first, last].map((at, side) => ({
      text: `${side ? "new" : "old"}: the snapshot of ${clockTime(times[at], true)}, ${inexact[at] || "exact"}`,
      warns: inexact[at] !== null,
    }));
    return { ...profile, columns, facts: [...sides, ...profile.facts] };
  }

  /** @param {Points | null} range */
  show(range) {
    this.range = range;
    const points = range || [0, this.last];
    ["from", "to"].forEach((name, side) => {
      const [slider, time] = [inputById(`history-${name}`), clockTime(this.data.times_ms[points[side]], true)];
      slider.value = String(points[side]);
      slider.setAttribute("aria-valuetext", time);
      byId(`history-${name}-time`).textContent = time;
    });
    inputById("history-clear").disabled = !range;
    byId("history-range").textContent = range ? this.describe(range) : "";
    this.mark();
  }

  /** @param {Points} range */
  describe([first, last]) {
    const { times_ms: times, resident } = this.data;
    /** @param {number[]} series */
    const change = (series) => signed(series[last] - series[first], bytes);
    const ofResident = resident[first] && resident[last] ? `, and ${change(resident)} resident` : "";
    return `In these ${duration(1e3 * (times[last] - times[first]))}: ${change(this.live)} live${ofResident}.`;
  }

  draw() {
    const { data: { times_ms: times, resident }, live, last } = this;
    const [width, most] = [byId("history").clientWidth, Math.max(...live, ...resident, 4)];
    const [length, labels] = [times[last] - times[0], Math.max(Math.floor(width / PIXELS_FOR_A_TIME), 1)];
    const [shares, isBrief] = [times.map((time) => (time - times[0]) / length), length < 3600e3];
    /** @type {[number, string][]} */
    const ticks = Array.from({ length: labels }, (_, at) => {
      return [at / labels, clockTime(times[0] + (length * at) / labels, isBrief, !isBrief)];
    });
    const label = `Live and resident bytes in ${times.length} snapshots, at most ${bytes(Math.max(...live))} live`;
    const { chart, figure, x, y, addBox } = plot(width, label, ticks, quarters(most, bytes));
    /** @type {(amount: number, at: number) => string} */
    const point = (amount, at) => `${x(shares[at])},${y(amount / most)}`;
    const band = svg("rect", { class: "range", y: y(1), height: y(0) - y(1) });
    chart.append(
      svg("polygon", { class: "area", points: [point(0, 0), ...live.map(point), point(0, last)].join(" ") }),
      svg("polyline", { class: "curve", points: live.map(point).join(" ") }),
      // A resident size of 0 was not read.
      svg("polyline", { class: "curve resident", points: resident.map((it, at) => it ? point(it, at) : "").join(" ") }),
      band,
    );
    times.forEach((time, at) => {
      const ofResident = resident[at] ? `, ${bytes(resident[at])} resident` : "";
      const title = `${bytes(live[at])} live${ofResident} at ${clockTime(time, true)}`;
      const [left, right] = [Math.max(at - 1, 0), Math.min(at + 1, last)].map((it) => (shares[at] + shares[it]) / 2);
      addBox([left, right, 0, 1], title, { class: "step" });
    });

    /** @param {Points | null} range */
    const mark = (range) => {
      const [left, right] = (range || [0, 0]).map((at) => x(shares[at]));
      band.setAttribute("x", String(left));
      band.setAttribute("width", String(right - left));
    };
    this.mark = () => mark(this.range);
    this.mark();
    this.followDrags(chart, mark, (offset) => {
      const distances = shares.map((share) => Math.abs(x(share) - offset));
      return distances.indexOf(Math.min(...distances));
    });
    byId("history").replaceChildren(figure);
  }

  /**
   * A click without a drag picks the range from there to the end.
   * @param {SVGElement} chart
   * @param {(range: Points | null) => void} mark
   * @param {(offset: number) => number} nearest Gives the snapshot that is drawn nearest to an offset in pixels.
   */
  followDrags(chart, mark, nearest) {
    /** @param {PointerEvent} event */
    const pointAt = ({ clientX }) => nearest(clientX - chart.getBoundingClientRect().left);
    chart.onpointerdown = (down) => {
      if (down.button !== 0) return;
      const start = pointAt(down);
      /** @type {(event: PointerEvent) => Points} */
      const rangeTo = (event) => [Math.min(start, pointAt(event)), Math.max(start, pointAt(event))];
      chart.setPointerCapture(down.pointerId);
      chart.onpointermove = (move) => mark(rangeTo(move));
      chart.onpointerup = (up) => {
        const [first, last] = rangeTo(up);
        this.choose(first < last ? [first, last] : [Math.min(first, this.last - 1), this.last]);
      };
    };
    chart.onlostpointercapture = () => {
      chart.onpointermove = chart.onpointerup = null;
      this.mark();
    };
  }
}

/** @param {number[]} changes */
function runningSums(changes) {
  let total = 0;
  return changes.map((change) => (total += change));
}

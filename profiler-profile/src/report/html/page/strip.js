// The heat strips, which show where in its blocks a context was accessed.
import { html } from "./dom.js";
import { number } from "./wording.js";

/**
 * @typedef {object} Strip
 * @property {number} context
 * @property {number[]} cells
 * @property {{cell: number, block: number} | null} bytes Null if offsets are shares of blocks of several sizes.
 * @property {string} summary
 */

/**
 * Where a cell begins, from 0 to 1.
 * @param {Strip} strip
 * @param {number} cell
 */
function shareBefore({ cells, bytes }, cell) {
  return bytes ? Math.min((cell * bytes.cell) / bytes.block, 1) : cell / cells.length;
}

/**
 * @param {Strip} strip
 * @param {number} cell
 * @param {number} less How many bytes before the cell the offset is.
 */
function offsetOf(strip, cell, less = 0) {
  const share = shareBefore(strip, cell);
  return strip.bytes ? number(Math.round(share * strip.bytes.block) - less) : `${Number((100 * share).toFixed(1))}%`;
}

/**
 * A cell without an access is blank. Any other has a minimum opacity, so that it is visible.
 * @param {Strip} strip
 * @param {number} intervals The most that its ruler may have.
 */
export function heatStrip(strip, intervals) {
  const { cells, summary } = strip;
  const most = Math.max(...cells);
  const parts = cells.map((count, cell) => {
    const seen = count ? `about ${number(count)} accesses` : "no access was sampled";
    const width = 100 * (shareBefore(strip, cell + 1) - shareBefore(strip, cell));
    return html("i", {
      style: `width: ${width}%; opacity: ${count && 0.2 + (0.8 * count) / most}`,
      title: `Offsets ${offsetOf(strip, cell)} to ${offsetOf(strip, cell + 1, 1)}: ${seen}`,
    });
  });
  const step = Math.ceil(cells.length / intervals);
  // A label in the last interval would run into the end's.
  const starts = [...cells.keys()].filter((cell) => cell % step === 0 && cell + step <= cells.length);
  const labels = starts.map((cell) => {
    return html("span", { style: `left: ${100 * shareBefore(strip, cell)}%` }, offsetOf(strip, cell));
  });
  const end = html("span", { class: "end" }, offsetOf(strip, cells.length) + (strip.bytes ? " B" : ""));
  return html(
    "div",
    { class: "heat", role: "img", "aria-label": summary },
    html("div", { class: "strip" }, ...parts),
    html("div", { class: "ruler" }, ...labels, end),
  );
}

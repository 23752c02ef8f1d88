// The flame graph. Only boxes that are wide enough to see are computed, which bounds its cost.
import { byId, html } from "./dom.js";
import { sum, unitOf, weightsOf } from "./profile.js";
import { percent, signed } from "./wording.js";

/**
 * @typedef {object} Drawing
 * @property {import("./profile.js").Profile} profile
 * @property {import("./profile.js").Column} column
 * @property {boolean} isInverted
 * @property {boolean} isByLine
 * @property {number[]} zoom The keys from the root to the box that fills the width.
 * @property {boolean[] | null} matches By frame.
 *
 * @typedef {object} Box
 * @property {number} key
 * @property {number} frame -1 for the root.
 * @property {Box | null} parent
 * @property {Box[]} children Those that are drawn.
 * @property {number} depth
 * @property {number[]} contexts
 * @property {number} weight
 * @property {number} start The weight to its left.
 */

const ROW_PIXELS = 20;
const MIN_PIXELS = 2;
const MIN_LABEL_PIXELS = 24;
const MAX_BOXES = 3000;

export class Flame {
  /** @param {(zoom: number[]) => void} onZoom */
  constructor(onZoom) {
    this.onZoom = onZoom;
    this.element = byId("flame");
    /** @type {Box[]} */
    this.boxes = [];
    /** @type {(box: Box) => string} */
    this.describe = () => "";
    this.selected = 0;

    /** @param {Event} event */
    const boxAt = (event) => this.boxes[Number(/** @type {HTMLElement} */ (event.target).dataset.box)];
    /** @param {Box | undefined} box */
    const tell = (box) => box && (byId("flame-status").textContent = this.describe(box));
    this.element.onclick = (event) => boxAt(event) && onZoom(pathTo(boxAt(event)));
    this.element.onmouseover = (event) => {
      if (tell(boxAt(event))) /** @type {HTMLElement} */ (event.target).title = this.describe(boxAt(event));
    };
    this.element.onmouseleave = () => tell(this.boxes[this.selected]);
    this.element.onkeydown = (event) => this.press(event);
  }

  /**
   * Returns the contexts under the zoomed box.
   * @param {Drawing} drawing
   */
  draw(drawing) {
    const weights = weightsOf(drawing.column);
    // Sorted by stack, neighbouring contexts mostly fall into the same box.
    const contexts = drawing.profile.data.order;
    const weight = sum(weights, contexts);
    /** @type {Box[]} */
    const above = [{ key: -1, frame: -1, parent: null, children: [], depth: 0, contexts, weight, start: 0 }];
    for (const key of drawing.zoom) {
      const parent = above[above.length - 1];
      const child = split(parent, drawing, weights).find((box) => box.key === key);
      if (!child) break;
      above.push({ ...child, start: 0 });
    }
    const top = above[above.length - 1];
    const pixelsPerWeight = this.element.clientWidth / Math.max(top.weight, 1);
    this.boxes = above.concat(widestUnder(top, drawing, weights, MIN_PIXELS / pixelsPerWeight));
    this.boxes.forEach((box) => box.parent && box.parent.children.push(box));
    this.describe = (box) => describeBox(box, drawing, weight);

    const rows = 1 + Math.max(...this.boxes.map((box) => box.depth));
    const canvas = html("div", { role: "none", style: `position: relative; height: ${rows * ROW_PIXELS}px` });
    this.boxes.forEach((box, index) => {
      const share = box.depth <= top.depth ? 1 : box.weight / top.weight;
      const left = box.start / Math.max(top.weight, 1);
      const hasLabel = box === top || box.weight * pixelsPerWeight >= MIN_LABEL_PIXELS;
      const item = boxElement(box, drawing, hasLabel);
      item.style.left = `${100 * left}%`;
      item.style.width = `${100 * share}%`;
      item.style.top = `${box.depth * ROW_PIXELS}px`;
      item.classList.toggle("above", box.depth < top.depth);
      item.id = `box-${index}`;
      item.dataset.box = String(index);
      canvas.append(item);
    });
    this.element.replaceChildren(canvas);
    this.select(top);
    this.element.scrollTop = (top.depth - 3) * ROW_PIXELS;
    return top.contexts;
  }

  /** @param {Box} box */
  select(box) {
    const former = this.element.querySelector("[aria-selected]");
    if (former) former.removeAttribute("aria-selected");
    this.selected = this.boxes.indexOf(box);
    const item = byId(`box-${this.selected}`);
    item.setAttribute("aria-selected", "true");
    item.setAttribute("aria-label", this.describe(box));
    this.element.setAttribute("aria-activedescendant", item.id);
    byId("flame-status").textContent = this.describe(box);
    return item;
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    const box = this.boxes[this.selected];
    const row = this.boxes.filter(({ depth }) => depth === box.depth).sort((a, b) => a.start - b.start);
    /** @param {Box | null | undefined} next */
    const move = (next) => next && this.select(next).scrollIntoView({ block: "nearest" });
    /** @type {Record<string, () => void>} */
    const actions = {
      ArrowUp: () => move(box.parent),
      ArrowDown: () => move(box.children[0]),
      ArrowLeft: () => move(row[row.indexOf(box) - 1]),
      ArrowRight: () => move(row[row.indexOf(box) + 1]),
      Enter: () => this.onZoom(pathTo(box)),
      Escape: () => this.onZoom([]),
    };
    if (event.key in actions && !event.altKey) {
      event.preventDefault();
      actions[event.key]();
    }
  }
}

/**
 * A box's children, the widest first.
 * @param {Box} parent
 * @param {Drawing} drawing
 * @param {number[]} weights
 */
function split(parent, { profile, isInverted, isByLine }, weights) {
  /** @type {Map<number, Box>} */
  const byKey = new Map();
  /** @type {Box | undefined} */
  let box;
  for (const context of parent.contexts) {
    const stack = profile.stacks[context];
    if (parent.depth >= stack.length) continue;
    const frame = stack[isInverted ? stack.length - 1 - parent.depth : parent.depth];
    const key = isByLine ? profile.frames[frame].lineKey : profile.frames[frame].functionKey;
    if (!box || box.key !== key) box = byKey.get(key);
    if (!box) {
      box = { key, frame, parent, children: [], depth: parent.depth + 1, contexts: [], weight: 0, start: 0 };
      byKey.set(key, box);
    }
    box.contexts.push(context);
    box.weight += weights[context];
  }
  const boxes = [...byKey.values()].sort((a, b) => b.weight - a.weight);
  let start = parent.start;
  for (const child of boxes) {
    child.start = start;
    start += child.weight;
  }
  return boxes;
}

/**
 * The widest boxes below `top`, each after its parent.
 * @param {Box} top
 * @param {Drawing} drawing
 * @param {number[]} weights
 * @param {number} minWeight
 */
function widestUnder(top, drawing, weights, minWeight) {
  const found = [];
  // Sorted narrowest first, so that `pop` gives the widest.
  const waiting = [top];
  for (let box; found.length <= MAX_BOXES && (box = waiting.pop()); ) {
    found.push(box);
    waiting.push(...split(box, drawing, weights).filter(({ weight }) => weight >= minWeight).reverse());
    waiting.sort((a, b) => a.weight - b.weight);
  }
  return found.slice(1);
}

/**
 * @param {Box} box
 * @returns {number[]}
 */
function pathTo(box) {
  return box.parent ? [...pathTo(box.parent), box.key] : [];
}

/**
 * @param {Box} box
 * @param {Drawing} drawing
 * @param {boolean} hasLabel
 */
function boxElement(box, { profile, column, isByLine, matches }, hasLabel) {
  const frame = profile.frames[box.frame];
  const line = frame && isByLine ? ` ${frame.position.replace(/.*\//, "")}` : "";
  const item = html("div", { role: "treeitem", "aria-level": box.depth + 1 });
  if (hasLabel) item.textContent = frame ? frame.shortName + line : "all";
  if (column.old_values) {
    const growth = sum(column.values, box.contexts) - sum(column.old_values, box.contexts);
    item.style.setProperty("--hue", growth > 0 ? "4" : "212");
    item.style.setProperty("--strength", `${15 + (85 * Math.abs(growth)) / Math.max(box.weight, 1)}%`);
    item.classList.toggle("foreign", growth === 0);
  } else if (!frame || frame.isStandard || !frame.position) {
    item.classList.add("foreign");
  } else {
    item.style.setProperty("--hue", String(warmHue(frame.shortName)));
  }
  item.classList.toggle("match", Boolean(matches && matches[box.frame]));
  return item;
}

/**
 * A function keeps its colour through every zoom and measure.
 * @param {string} name
 */
function warmHue(name) {
  let hash = 0;
  for (let at = 0; at < name.length; at++) hash = (31 * hash + name.charCodeAt(at)) % 9973;
  return 12 + (hash % 36);
}

/**
 * @param {Box} box
 * @param {Drawing} drawing
 * @param {number} whole
 */
function describeBox(box, { profile, column, isByLine }, whole) {
  const frame = profile.frames[box.frame];
  const name = frame ? frame.name + (isByLine ? ` ${frame.position}` : "") : "all";
  const unit = unitOf(column);
  const value = sum(column.values, box.contexts);
  if (!column.old_values) return `${unit(value)} ${column.heading} (${percent(value, whole)}): ${name}`;
  const old = sum(column.old_values, box.contexts);
  return `${signed(value - old, unit)} ${column.heading}, from ${unit(old)} to ${unit(value)}: ${name}`;
}

// The flame graph. Only boxes that are wide enough to see are computed, which bounds its cost.
import { byId, html } from "./dom.js";
import { digest } from "./link.js";
import { sum, unitOf, weightsOf, withoutLine } from "./profile.js";
import { counted, number, percent, signed } from "./wording.js";

/**
 * @typedef {object} Drawing
 * @property {import("./profile.js").Profile} profile
 * @property {import("./profile.js").Column} column
 * @property {boolean} isInverted
 * @property {boolean} isByLine
 * @property {string[]} zoom
 * @property {boolean[] | null} matches By frame.
 *
 * @typedef {object} Box
 * @property {number | string} key
 * @property {number} frame -1 for the root.
 * @property {Box | null} parent
 * @property {Box[]} children Those that are drawn.
 * @property {Box[]} parts All of its children, once they are computed.
 * @property {number} depth
 * @property {number[]} contexts
 * @property {number} weight
 * @property {number} start The weight to its left.
 */

const ROW_PIXELS = 20;
const MIN_PIXELS = 2;
const MIN_LABEL_PIXELS = 24;
const MAX_BOXES = 3000;

/** Turns the orange of native frames into green. */
const PYTHON_HUE_SHIFT = 110;

export class Flame {
  /** @param {(zoom: string[]) => void} onZoom */
  constructor(onZoom) {
    /** @type {(box: Box) => string[]} */
    this.pathTo = () => [];
    /** @param {Box} box */
    this.zoomTo = (box) => onZoom(this.pathTo(box));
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
    this.element.onclick = (event) => boxAt(event) && this.zoomTo(boxAt(event));
    this.element.onmouseover = (event) => {
      if (tell(boxAt(event))) /** @type {HTMLElement} */ (event.target).title = this.describe(boxAt(event));
    };
    this.element.onmouseleave = () => tell(this.boxes[this.selected]);
    this.element.onkeydown = (event) => this.press(event);
  }

  /**
   * Returns as much of the zoom as the profile has, and the contexts under it.
   * @param {Drawing} drawing
   */
  draw(drawing) {
    const weights = weightsOf(drawing.column);
    // Sorted by stack, neighbouring contexts mostly fall into the same box.
    const contexts = drawing.profile.contextsOf(drawing.column);
    const weight = sum(weights, contexts);
    /** @type {Box[]} */
    const above = [{ ...emptyBox(-1, -1, null), contexts, weight }];
    for (const step of drawing.zoom) {
      const parent = above[above.length - 1];
      const child = split(parent, drawing, weights).find((box) => stepTo(box, drawing) === step);
      if (!child) break;
      above.push({ ...child, start: 0 });
    }
    const top = above[above.length - 1];
    const pixelsPerWeight = this.element.clientWidth / Math.max(top.weight, 1);
    this.boxes = above.concat(widestUnder(top, drawing, weights, MIN_PIXELS / pixelsPerWeight));
    this.boxes.forEach((box) => box.parent && box.parent.children.push(box));
    this.describe = (box) => describeBox(box, drawing, weight);
    this.pathTo = (box) => (box.parent ? [...this.pathTo(box.parent), stepTo(box, drawing)] : []);
    const undrawn = this.boxes.map((box) => undrawnContexts(box, weights));
    byId("flame-cut").textContent = describeUndrawn(undrawn.flat(), weights, top, this.boxes.length - above.length);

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
      if (undrawn[index].length) markCut(item, box, undrawn[index], drawing);
      item.id = `box-${index}`;
      item.dataset.box = String(index);
      canvas.append(item);
    });
    this.element.replaceChildren(canvas);
    this.select(top);
    this.element.scrollTop = (top.depth - 3) * ROW_PIXELS;
    return { zoom: this.pathTo(top), contexts: top.contexts };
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
      Home: () => move(row[0]),
      End: () => move(row[row.length - 1]),
      Enter: () => this.zoomTo(box),
      " ": () => this.zoomTo(box),
      Escape: () => this.zoomTo(this.boxes[0]),
    };
    if (event.key in actions && !event.altKey && !event.metaKey) {
      event.preventDefault();
      actions[event.key]();
    }
  }
}

/**
 * @param {number | string} key
 * @param {number} frame
 * @param {Box | null} parent
 * @returns {Box}
 */
function emptyBox(key, frame, parent) {
  const depth = parent ? parent.depth + 1 : 0;
  return { key, frame, parent, children: [], parts: [], depth, contexts: [], weight: 0, start: 0 };
}

/**
 * A box's children, the widest first.
 * @param {Box} parent
 * @param {Drawing} drawing
 * @param {number[]} weights
 */
function split(parent, { profile, isInverted, isByLine }, weights) {
  /** @type {Map<number | string, Box>} */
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
      box = emptyBox(key, frame, parent);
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
    box.parts = split(box, drawing, weights);
    waiting.push(...box.parts.filter(({ weight }) => weight >= minWeight).reverse());
    waiting.sort((a, b) => a.weight - b.weight);
  }
  return found.slice(1);
}

/**
 * What tells a box from its siblings in a link.
 * @param {Box} box
 * @param {Drawing} drawing
 */
function stepTo(box, { profile, isByLine }) {
  return digest(nameOf(profile.frames[box.frame], isByLine, true));
}

/**
 * A Python function goes with its file, since names such as `<module>` occur in many.
 * @param {import("./profile.js").Frame | undefined} frame
 * @param {boolean} isByLine
 * @param {boolean} isWhole
 */
function nameOf(frame, isByLine, isWhole) {
  if (!frame) return "all";
  const [name, position] = isWhole ? [frame.name, frame.position] : [frame.shortName, frame.shortPosition];
  return isByLine ? `${name} ${position}` : frame.isPython ? `${name} ${withoutLine(position)}` : name;
}

/**
 * The contexts whose stacks go on below a box, in boxes that are not drawn.
 * @param {Box} box
 * @param {number[]} weights
 */
function undrawnContexts(box, weights) {
  const drawn = new Set(box.children);
  return box.parts.flatMap((part) => (drawn.has(part) ? [] : part.contexts)).filter((it) => weights[it] > 0);
}

/**
 * @param {number[]} contexts
 * @param {number[]} weights
 * @param {Box} top
 * @param {number} boxes How many are drawn below `top`.
 */
function describeUndrawn(contexts, weights, top, boxes) {
  if (contexts.length === 0) return "";
  const why = boxes < MAX_BOXES ? "Some boxes are too narrow to draw" : `Only ${number(boxes)} boxes are drawn`;
  const stacks = `${counted(contexts.length, "stack")} (${percent(sum(weights, contexts), top.weight)})`;
  return `${why}, which cuts ${stacks} short at a dotted edge. Zoom in, or see the table.`;
}

/**
 * Marks a box's lower edge where its undrawn children would be, which is right of the drawn ones.
 * @param {HTMLElement} item
 * @param {Box} box
 * @param {number[]} contexts
 * @param {Drawing} drawing
 */
function markCut(item, { depth, weight, children, parts }, contexts, { profile, isInverted, matches }) {
  /** @param {Box[]} boxes */
  const shareOf = (boxes) => (100 * boxes.reduce((total, box) => total + box.weight, 0)) / weight;
  item.style.setProperty("--cut-width", `${shareOf(parts) - shareOf(children)}%`);
  item.style.setProperty("--cut-right", `${100 - shareOf(parts)}%`);
  const hidesMatch = matches !== null && contexts.some((context) => {
    const stack = profile.stacks[context];
    return (isInverted ? stack.slice(0, stack.length - depth) : stack.slice(depth)).some((frame) => matches[frame]);
  });
  item.classList.add("cut");
  item.classList.toggle("hides-match", hidesMatch);
}

/**
 * @param {Box} box
 * @param {Drawing} drawing
 * @param {boolean} hasLabel
 */
function boxElement(box, drawing, hasLabel) {
  const { profile, column, isByLine, matches } = drawing;
  const frame = profile.frames[box.frame];
  const item = html("div", { role: "treeitem", "aria-level": box.depth + 1 });
  if (hasLabel) item.textContent = nameOf(frame, isByLine, false);
  if (column.old_values) {
    const growth = sum(column.values, box.contexts) - sum(column.old_values, box.contexts);
    item.style.setProperty("--hue", growth > 0 ? "4" : "212");
    item.style.setProperty("--strength", `${15 + (85 * Math.abs(growth)) / Math.max(box.weight, 1)}%`);
    item.classList.toggle("foreign", growth === 0);
  } else if (frame && frame.isPython) {
    item.style.setProperty("--hue", String(PYTHON_HUE_SHIFT + warmHue(frame.shortName)));
  } else if (!frame || frame.isStandard || !frame.position || isInsideSite(box, drawing)) {
    item.classList.add("foreign");
  } else {
    item.style.setProperty("--hue", String(warmHue(frame.shortName)));
  }
  item.classList.toggle("python", Boolean(frame && frame.isPython));
  item.classList.toggle("match", Boolean(matches && matches[box.frame]));
  return item;
}

/**
 * Whether the box allocates for a caller in all of its stacks, as a wrapper does.
 * @param {Box} box
 * @param {Drawing} drawing
 */
function isInsideSite({ contexts, depth }, { profile, isInverted }) {
  return contexts.every((context) => {
    return (isInverted ? profile.stacks[context].length - depth : depth - 1) > profile.siteDepths[context];
  });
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
  const name = nameOf(profile.frames[box.frame], isByLine, true);
  const unit = unitOf(column);
  const value = sum(column.values, box.contexts);
  if (!column.old_values) return `${unit(value)} ${column.heading} (${percent(value, whole)}): ${name}`;
  const old = sum(column.old_values, box.contexts);
  return `${signed(value - old, unit)} ${column.heading}, from ${unit(old)} to ${unit(value)}: ${name}`;
}

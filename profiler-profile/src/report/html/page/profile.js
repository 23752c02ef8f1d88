// One profile's data. `data.rs` writes it, and explains its members.
import { bytes, number } from "./wording.js";

/**
 * @typedef {object} Column
 * @property {string} name
 * @property {string} heading
 * @property {string} noun
 * @property {boolean} of_mappings
 * @property {string | null} why_unavailable
 * @property {number[]} values
 * @property {number[] | null} old_values
 *
 * @typedef {object} Data
 * @property {string} title
 * @property {{text: string, warns: boolean}[]} facts
 * @property {Column[]} columns
 * @property {string} opening_column
 * @property {string[]} texts
 * @property {[number, number, number, number][]} frames
 * @property {number[]} stacks
 * @property {number[]} order
 * @property {number[]} site_depths
 * @property {number[][]} notes
 * @property {number} no_python_frame
 * @property {number[]} mappings
 * @property {[number, number][]} classes
 * @property {import("./strip.js").Strip[]} strips
 * @property {[number, string][]} suspects
 * @property {[number, string][]} candidates
 * @property {string} next_step
 * @property {import("./memory.js").Memory | null} memory
 * @property {import("./history.js").HistoryData | null} history
 * @property {{step_ns: number, live_bytes: number[]} | null} timeline
 * @property {[number, number, number][]} size_lifetimes
 * @property {string[]} chart_notes
 *
 * @typedef {object} Frame
 * @property {string} name
 * @property {string} shortName
 * @property {string} position
 * @property {string} shortPosition
 * @property {boolean} isInline
 * @property {boolean} isStandard
 * @property {boolean} isMarker Whether it stands for missing frames.
 * @property {boolean} isPython
 * @property {number | string} functionKey The same for all frames of a function.
 * @property {number} lineKey The same for all frames of a function at one line.
 */

const INLINE = 1;
const STANDARD = 2;
const MARKER = 4;
const PYTHON = 8;

export class Profile {
  /** @param {Data} data */
  constructor(data) {
    this.data = data;
    this.isDiff = data.columns[0].old_values !== null;
    /** @type {Frame[]} */
    this.frames = data.frames.map(([name, shortName, position, flags]) => ({
      name: data.texts[name],
      shortName: data.texts[shortName],
      position: data.texts[position],
      shortPosition: data.texts[position].replace(/.*\//, ""),
      isInline: (flags & INLINE) !== 0,
      isStandard: (flags & STANDARD) !== 0,
      isMarker: (flags & MARKER) !== 0,
      isPython: (flags & PYTHON) !== 0,
      functionKey: flags & PYTHON ? `${data.texts[name]} ${withoutLine(data.texts[position])}` : name,
      lineKey: name * data.texts.length + position,
    }));
    this.hasPython = this.frames.some(({ isPython }) => isPython);
    this.hidesNative = false;
    /** For each context, indices into `frames`, from the root. */
    this.wholeStacks = unpackStacks(data);
    /** The same without the frames that are hidden. */
    this.stacks = this.wholeStacks;
    /** For each context, the index of its site in `stacks`. */
    this.siteDepths = this.stacks.map((_, context) => this.wholeSiteDepth(context));

    const mappings = new Set(data.mappings);
    this.heapContexts = data.order.filter((context) => !mappings.has(context));
    this.mappingContexts = data.order.filter((context) => mappings.has(context));
    /** @type {Map<number, Data["strips"]>} */
    this.strips = new Map();
    data.strips.forEach((strip) => this.strips.set(strip.context, [...this.stripsOf(strip.context), strip]));
  }

  /**
   * The contexts that a measure covers, sorted by stack.
   * @param {Column} column
   */
  contextsOf(column) {
    return column.of_mappings ? this.mappingContexts : this.heapContexts;
  }

  /** @param {boolean} hides */
  hideNative(hides) {
    this.hidesNative = hides;
    this.stacks = this.wholeStacks.map((stack, context) => {
      const { kept, site } = this.keptDepths(context);
      const shown = kept.map((depth) => stack[depth]);
      const isNative = hides && !shown.some((frame) => this.frames[frame].isPython);
      this.siteDepths[context] = isNative ? 1 : kept.indexOf(site);
      return isNative ? [this.data.no_python_frame, stack[site]] : shown;
    });
  }

  /**
   * Which indices of a whole stack are not hidden, and which of them is the site. A stack without
   * Python frames keeps all.
   * @param {number} context
   */
  keptDepths(context) {
    const frames = this.wholeStacks[context].map((frame) => this.frames[frame]);
    const [all, site] = [[...frames.keys()], this.wholeSiteDepth(context)];
    const python = this.hidesNative ? all.filter((depth) => frames[depth].isPython) : [];
    if (python.length === 0) return { kept: all, site };
    const callers = python.filter((depth) => depth <= site);
    const kept = all.filter((depth) => frames[depth].isPython || frames[depth].isMarker);
    return { kept, site: callers.length ? callers[callers.length - 1] : python[0] };
  }

  /** @param {number} context */
  wholeSiteDepth(context) {
    return this.wholeStacks[context].length - 1 - this.data.site_depths[context];
  }

  /** @param {number} context */
  site(context) {
    return this.frames[this.stacks[context][this.siteDepths[context]]];
  }

  /** @param {number} context */
  verdict(context) {
    const [name, reason] = this.data.classes[context].map((text) => this.data.texts[text]);
    return { name, reason };
  }

  /** @param {number} context */
  stripsOf(context) {
    return this.strips.get(context) || [];
  }

  /**
   * For each frame, whether the text is in any of the forms in which the page shows the frame.
   * Null if the text is blank.
   * @param {string} text
   */
  search(text) {
    /** @param {string} any */
    const plain = (any) => any.toLowerCase().replace(/\s+/g, " ");
    const wanted = plain(text).trim();
    if (!wanted) return null;
    return this.frames.map(({ name, shortName, position, shortPosition }) => {
      return plain(`${name} ${position}`).includes(wanted) || plain(`${shortName} ${shortPosition}`).includes(wanted);
    });
  }

  /**
   * @param {number[]} contexts
   * @param {boolean[]} matches
   */
  matching(contexts, matches) {
    return contexts.filter((context) => this.stacks[context].some((frame) => matches[frame]));
  }
}

/** @param {string} position */
export function withoutLine(position) {
  return position.replace(/:\d+$/, "");
}

/** @param {Data} data */
function unpackStacks({ stacks, order }) {
  /** @type {number[][]} */
  const unpacked = new Array(order.length).fill([]);
  /** @type {number[]} */
  let last = [];
  let at = 0;
  for (const context of order) {
    const end = at + 2 + stacks[at + 1];
    last = unpacked[context] = last.slice(0, stacks[at]).concat(stacks.slice(at + 2, end));
    at = end;
  }
  return unpacked;
}

/** @param {Column} column */
export function unitOf(column) {
  return column.name === "count" ? number : bytes;
}

/**
 * @param {number[]} values
 * @param {number[]} contexts
 */
export function sum(values, contexts) {
  let total = 0;
  for (const context of contexts) total += values[context];
  return total;
}

/**
 * How wide each context is drawn. A diff uses the larger side, so that removed contexts stay visible.
 * @param {Column} column
 */
export function weightsOf({ values, old_values: oldValues }) {
  return oldValues ? values.map((value, context) => Math.max(value, oldValues[context])) : values;
}

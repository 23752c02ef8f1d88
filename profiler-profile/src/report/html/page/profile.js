// One profile's data. `data.rs` writes it, and explains its members.
import { bytes, number } from "./wording.js";

/**
 * @typedef {object} Column
 * @property {string} name
 * @property {string} heading
 * @property {string} noun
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
 * @property {string[]} classes
 * @property {[number, number[], string][]} strips
 * @property {[number, string][]} suspects
 * @property {[number, string][]} candidates
 * @property {string} next_step
 * @property {{step_ns: number, live_bytes: number[]} | null} timeline
 * @property {[number, number, number][]} size_lifetimes
 * @property {string[]} chart_notes
 *
 * @typedef {object} Frame
 * @property {string} name
 * @property {string} shortName
 * @property {string} position
 * @property {boolean} isInline
 * @property {boolean} isStandard
 * @property {number} functionKey The same for all frames of a function.
 * @property {number} lineKey The same for all frames of a function at one line.
 */

const INLINE = 1;
const STANDARD = 2;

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
      isInline: (flags & INLINE) !== 0,
      isStandard: (flags & STANDARD) !== 0,
      functionKey: name,
      lineKey: name * data.texts.length + position,
    }));
    /** For each context, indices into `frames`, from the root. */
    this.stacks = unpackStacks(data);
    this.contexts = this.stacks.map((_, context) => context);
  }

  /**
   * The index of a context's site in its stack, which begins at the root.
   * @param {number} context
   */
  siteDepth(context) {
    return this.stacks[context].length - 1 - this.data.site_depths[context];
  }

  /** @param {number} context */
  site(context) {
    return this.frames[this.stacks[context][this.siteDepth(context)]];
  }

  /**
   * For each frame, whether its name or its position contains the text, ignoring case.
   * @param {string} text
   */
  search(text) {
    const wanted = text.toLowerCase();
    return this.frames.map((frame) => `${frame.name} ${frame.position}`.toLowerCase().includes(wanted));
  }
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

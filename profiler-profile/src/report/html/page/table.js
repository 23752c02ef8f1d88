// The table of contexts. It sorts all of them, and makes rows for a page at a time.
import { heatStrip } from "./charts.js";
import { byId, html, plainButton } from "./dom.js";
import { unitOf } from "./profile.js";
import { number, signed } from "./wording.js";

/**
 * @typedef {import("./profile.js").Profile} TabledProfile
 *
 * @typedef {object} Field
 * @property {string} heading
 * @property {(context: number) => number} value
 * @property {(value: number) => Node | string} show
 */

const PAGE_ROWS = 50;
const CALLERS_SHOWN = 4;
const SITE = "site";

/** @type {Record<string, string>} */
const CLASS_WORDS = { cold: "cold", not_cold: "not cold", unknown: "class unknown" };

export class ContextTable {
  /** @param {TabledProfile} profile */
  constructor(profile) {
    this.profile = profile;
    /** @type {Field[]} */
    this.fields = [];
    /** @type {number[]} */
    this.contexts = [];
    this.order = { heading: "", isAscending: false };
    this.body = html("tbody");
    this.shown = 0;
    byId("more").onclick = () => this.addRows()[0].focus();
  }

  /** @param {import("./profile.js").Column} column */
  measureBy(column) {
    const measured = this.profile.data.columns.filter((it) => !it.why_unavailable);
    this.fields = this.profile.isDiff ? diffFields(column) : measured.map(field);
    this.order = { heading: this.profile.isDiff ? "change" : column.heading, isAscending: false };
  }

  /** @param {number[]} contexts */
  show(contexts) {
    const { heading, isAscending } = this.order;
    const sorted = this.fields.find((it) => it.heading === heading);
    const keys = this.profile.contexts.map((it) => (sorted ? sorted.value(it) : this.profile.site(it).name));
    const sign = isAscending ? 1 : -1;
    this.contexts = contexts.slice().sort((a, b) => (keys[a] < keys[b] ? -sign : keys[a] > keys[b] ? sign : a - b));

    const headers = [this.header(SITE, ""), ...this.fields.map((it) => this.header(it.heading, "amount"))];
    if (!this.profile.isDiff) headers.push(html("th", { scope: "col", class: "accesses" }, "accesses by offset"));
    this.body = html("tbody");
    this.shown = 0;
    byId("contexts").replaceChildren(html("thead", {}, html("tr", {}, ...headers)), this.body);
    const all = this.profile.contexts.length;
    const rest = contexts.length === all ? "" : ` of ${number(all)}, by the zoom and the search`;
    byId("context-count").textContent = number(contexts.length) + rest;
    this.addRows();
  }

  /**
   * Opens one context's stack, and moves to it.
   * @param {number} context
   */
  reveal(context) {
    const row = this.contexts.indexOf(context);
    while (this.shown <= row) this.addRows();
    const button = /** @type {HTMLElement} */ (this.body.querySelectorAll(".site button")[row]);
    if (button.getAttribute("aria-expanded") === "false") button.click();
    button.focus();
  }

  /**
   * @param {string} heading
   * @param {string} kind
   */
  header(heading, kind) {
    const isSorted = heading === this.order.heading;
    const sort = () => {
      this.order = { heading, isAscending: isSorted ? !this.order.isAscending : heading === SITE };
      this.show(this.contexts);
      /** @type {HTMLElement} */ (byId("contexts").querySelector("[aria-sort] button")).focus();
    };
    const header = html("th", { scope: "col", class: kind }, plainButton(sort, heading));
    if (isSorted) header.setAttribute("aria-sort", this.order.isAscending ? "ascending" : "descending");
    return header;
  }

  /** Returns the new rows' buttons. */
  addRows() {
    const page = this.contexts.slice(this.shown, this.shown + PAGE_ROWS);
    this.shown += page.length;
    byId("more").hidden = this.shown === this.contexts.length;
    return page.map((context) => this.addRow(context));
  }

  /** @param {number} context */
  addRow(context) {
    const { profile } = this;
    const row = html("tr");
    /** @type {HTMLElement | null} */
    let detail = null;
    const toggle = () => {
      if (detail) detail.remove();
      detail = detail ? null : detailRow(profile, context, row.children.length);
      if (detail) row.after(detail);
      button.setAttribute("aria-expanded", String(detail !== null));
    };
    const site = profile.site(context);
    const button = plainButton(toggle, ...frameParts(site.shortName, site.position.replace(/.*\//, "")));
    button.setAttribute("aria-expanded", "false");
    button.title = `${site.name} ${site.position}`;
    const callers = profile.stacks[context].slice(0, profile.siteDepth(context)).slice(-CALLERS_SHOWN).reverse();
    const chain = callers.map((frame) => `← ${profile.frames[frame].shortName}`).join(" ");
    row.append(html("td", { class: "site" }, button, html("span", { class: "callers" }, chain)));
    row.append(...this.fields.map(({ value, show }) => html("td", { class: "amount" }, show(value(context)))));
    if (!profile.isDiff) row.append(accessCell(profile, context));
    this.body.append(row);
    return button;
  }
}

/**
 * @param {import("./profile.js").Column} column
 * @returns {Field}
 */
function field(column) {
  return { heading: column.heading, value: (context) => column.values[context], show: unitOf(column) };
}

/**
 * @param {import("./profile.js").Column} column
 * @returns {Field[]}
 */
function diffFields(column) {
  const old = { ...field({ ...column, values: column.old_values || [] }), heading: "old" };
  return [old, { ...field(column), heading: "new" }, {
    heading: "change",
    value: (context) => column.values[context] - old.value(context),
    show: (change) => changeText(change, column),
  }];
}

/**
 * @param {number} change
 * @param {import("./profile.js").Column} column
 */
export function changeText(change, column) {
  return html("span", { class: ["shrank", "", "grew"][Math.sign(change) + 1] }, signed(change, unitOf(column)));
}

/**
 * @param {string} name
 * @param {string} position
 */
export function frameParts(name, position) {
  return [html("span", { class: "name" }, name), " ", html("span", { class: "position" }, position)];
}

/**
 * @param {TabledProfile} profile
 * @param {number} context
 */
function stripsOf(profile, context) {
  return profile.data.strips.filter(([owner]) => owner === context);
}

/**
 * @param {TabledProfile} profile
 * @param {number} context
 */
function accessCell(profile, context) {
  const words = CLASS_WORDS[profile.data.classes[context]];
  const strips = stripsOf(profile, context).map(([, cells, end]) => heatStrip(cells, end));
  return html("td", { class: "muted" }, words || "not measured", ...strips);
}

/**
 * @param {TabledProfile} profile
 * @param {number} context
 * @param {number} columns
 */
function detailRow(profile, context, columns) {
  const notes = profile.data.notes[context].map((text) => html("p", {}, profile.data.texts[text]));
  const strips = stripsOf(profile, context).map(([, cells, end]) => {
    return html("div", { class: "ruler" }, "0", heatStrip(cells, end), end);
  });
  const frames = profile.stacks[context].slice().reverse().map((index) => {
    const { name, position, isInline, isStandard } = profile.frames[index];
    const parts = frameParts(name, position + (isInline ? " (inlined)" : ""));
    return html("li", { class: isStandard ? "muted" : "" }, ...parts);
  });
  const cell = html("td", { colspan: columns }, ...notes, ...strips, html("ol", {}, ...frames));
  return html("tr", { class: "detail" }, cell);
}

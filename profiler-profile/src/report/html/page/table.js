// The table of contexts. It sorts all of them, and makes rows for a page at a time.
import { callersLine, classCell, detailRow, frameParts } from "./context.js";
import { byId, html, plainButton } from "./dom.js";
import { unitOf } from "./profile.js";
import { number, signed } from "./wording.js";

/**
 * @typedef {object} Field
 * @property {string} heading
 * @property {(context: number) => number} value
 * @property {(value: number) => Node | string} show
 *
 * @typedef {{sort: string, ascending: boolean}} Order
 */

const PAGE_ROWS = 50;
const SITE = "site";

export class ContextTable {
  /**
   * Draws the first page. An order that names no column gives way to the measure's.
   * @param {import("./profile.js").Profile} profile
   * @param {import("./profile.js").Column} column
   * @param {number[]} contexts
   * @param {Order} wanted
   * @param {(order: Order) => void} onSort
   */
  constructor(profile, column, contexts, wanted, onSort) {
    this.profile = profile;
    this.onSort = onSort;
    const alike = profile.data.columns.filter((it) => !it.why_unavailable && it.of_mappings === column.of_mappings);
    this.fields = profile.isDiff ? diffFields(column) : alike.map(field);
    this.hasClasses = !profile.isDiff && !column.of_mappings;
    this.hasWantedOrder = wanted.sort === SITE || this.fields.some(({ heading }) => heading === wanted.sort);
    this.order = this.hasWantedOrder ? wanted : { sort: profile.isDiff ? "change" : column.heading, ascending: false };

    const sorted = this.fields.find(({ heading }) => heading === this.order.sort);
    const keys = profile.stacks.map((_, it) => (sorted ? sorted.value(it) : profile.site(it).shortName));
    const sign = this.order.ascending ? 1 : -1;
    this.contexts = contexts.slice().sort((a, b) => (keys[a] < keys[b] ? -sign : keys[a] > keys[b] ? sign : a - b));

    const headers = [this.header(SITE, ""), ...this.fields.map((it) => this.header(it.heading, "amount"))];
    if (this.hasClasses) headers.push(html("th", { scope: "col", class: "class" }, "class, and accesses by offset"));
    this.body = html("tbody");
    this.shown = 0;
    byId("contexts").replaceChildren(html("thead", {}, html("tr", {}, ...headers)), this.body);
    const all = profile.contextsOf(column).length;
    const rest = contexts.length === all ? "" : ` of ${number(all)}, by the zoom and the search`;
    byId("context-count").textContent = number(contexts.length) + rest;
    byId("more").onclick = () => this.addRows()[0].focus();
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
    button.scrollIntoView({ block: "center" });
  }

  /**
   * @param {string} heading
   * @param {string} kind
   */
  header(heading, kind) {
    const isSorted = heading === this.order.sort;
    const sort = () => {
      this.onSort({ sort: heading, ascending: isSorted ? !this.order.ascending : heading === SITE });
      /** @type {HTMLElement} */ (byId("contexts").querySelector("[aria-sort] button")).focus();
    };
    const header = html("th", { scope: "col", class: kind }, plainButton(sort, heading));
    if (isSorted) header.setAttribute("aria-sort", this.order.ascending ? "ascending" : "descending");
    return header;
  }

  /** Returns the new rows' buttons. */
  addRows() {
    const page = this.contexts.slice(this.shown, this.shown + PAGE_ROWS);
    this.shown += page.length;
    byId("more-contexts").hidden = this.shown === this.contexts.length;
    byId("rows-shown").textContent = `The first ${number(this.shown)} of ${number(this.contexts.length)} are shown.`;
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
    const button = plainButton(toggle, ...frameParts(site, false));
    button.setAttribute("aria-expanded", "false");
    button.title = `${site.name} ${site.position}`;
    row.append(html("td", { class: "site" }, button, callersLine(profile, context)));
    for (const { heading, value, show } of this.fields) {
      row.append(html("td", { class: "amount", "data-heading": heading }, show(value(context))));
    }
    if (this.hasClasses) row.append(classCell(profile, context));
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

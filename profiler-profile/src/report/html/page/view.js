// Shows one profile as the reader has chosen to see it.
import { drawCharts } from "./charts.js";
import { byId, html, inputById } from "./dom.js";
import { Flame } from "./flame.js";
import { listLeaks } from "./leaks.js";
import { Profile, sum, unitOf, weightsOf } from "./profile.js";
import { ContextTable, changeText } from "./table.js";
import { counted, percent } from "./wording.js";

export class ProfileView {
  /**
   * Draws the parts that no choice affects.
   * @param {import("./profile.js").Data} data
   * @param {(changes: Partial<import("./link.js").Choices>) => void} choose
   */
  constructor(data, choose) {
    this.profile = new Profile(data);
    this.choose = choose;
    this.flame = new Flame((zoom) => choose({ zoom }));
    this.opening = this.column = data.columns.find(({ name }) => name === data.opening_column) || data.columns[0];
    /** @type {ContextTable | null} */
    this.table = null;

    document.title = `${data.title} - memprofd`;
    byId("title").textContent = data.title;
    const facts = data.facts.map(({ text, warns }) => html("li", { class: warns ? "warning" : "" }, text));
    byId("facts").replaceChildren(...facts);
    byId("measures").replaceChildren(...data.columns.map((column) => this.measureTile(column)));
    byId("python-choice").hidden = !this.profile.hasPython;
    byId("next-step").textContent = data.next_step;
    byId("charts").hidden = this.profile.isDiff;
    this.listLeaks();
  }

  /** @param {import("./profile.js").Column} column */
  measureTile(column) {
    const radio = html("input", { type: "radio", name: "measure", id: `measure-${column.name}` });
    radio.disabled = column.why_unavailable !== null;
    radio.onchange = () => this.choose({ measure: column.name, sort: "", ascending: false });
    if (column.why_unavailable) {
      const why = html("small", {}, column.why_unavailable);
      return html("label", {}, radio, column.heading, html("b", {}, "not measured"), why);
    }

    const contexts = this.profile.contextsOf(column);
    const total = sum(column.values, contexts);
    const old = column.old_values && sum(column.old_values, contexts);
    const amount = old === null ? unitOf(column)(total) : changeText(total - old, column);
    const heading = column.heading + (column.noun.includes("estimated") ? ", est." : "");
    return html("label", { title: column.noun }, radio, heading, html("b", {}, amount));
  }

  listLeaks() {
    /** @param {number} context */
    const reveal = (context) => {
      this.choose({ search: "", zoom: [], measure: this.column.of_mappings ? "live" : this.column.name });
      if (this.table) this.table.reveal(context);
    };
    listLeaks(this.profile, "suspects", reveal);
    listLeaks(this.profile, "candidates", reveal);
  }

  /**
   * Returns what is shown, and a sentence for each choice that this profile cannot meet.
   * @param {import("./link.js").Choices} wanted
   */
  show(wanted) {
    const { profile } = this;
    const misses = [];
    const named = profile.data.columns.find(({ name, why_unavailable: why }) => name === wanted.measure && !why);
    const column = (this.column = named || this.opening);
    if (wanted.measure && !named) {
      misses.push(`This profile lacks the link's measure, ${wanted.measure}, so it shows ${column.noun}.`);
    }
    const python = wanted.python && profile.hasPython;
    if (python !== wanted.python) misses.push("This profile has no Python frames, so it shows the native ones.");
    if (python !== profile.hidesNative) {
      profile.hideNative(python);
      this.listLeaks();
    }

    inputById(`measure-${column.name}`).checked = true;
    byId("flame-legend").textContent = profile.isDiff
      ? `${column.noun}: red grew, blue shrank; as wide as the larger side`
      : column.noun;
    const matches = profile.search(wanted.search);
    const { zoom, contexts: zoomed } = this.drawFlame(wanted, matches);
    if (zoom.length < wanted.zoom.length) {
      const depth = `the first ${zoom.length} of its ${counted(wanted.zoom.length, "frame")}`;
      const rest = zoom.length > 0 ? `, and has only ${depth}` : "";
      misses.push(`This profile lacks the stack that the link zooms to${rest}.`);
    }
    inputById("reset").disabled = zoom.length === 0;

    const found = matches ? profile.matching(zoomed, matches) : zoomed;
    byId("matched").textContent = matches ? this.describeMatches(matches, found, zoomed) : "";
    this.table = new ContextTable(profile, column, found, wanted, this.choose);
    const order = this.table.hasWantedOrder ? {} : { sort: "", ascending: false };
    return { shown: { ...wanted, measure: column.name, zoom, python, ...order }, misses };
  }

  /**
   * @param {boolean[]} matches
   * @param {number[]} found
   * @param {number[]} zoomed
   */
  describeMatches(matches, found, zoomed) {
    const { profile, column } = this;
    const elsewhere = profile.matching(profile.contextsOf(column), matches).length - found.length;
    if (found.length + elsewhere === 0) {
      return `No frame matches${profile.hidesNative ? ", but native ones are hidden" : ""}`;
    }
    const weights = weightsOf(column);
    const outside = elsewhere ? `; the zoom hides ${counted(elsewhere, "matching context")}` : "";
    return `${percent(sum(weights, found), sum(weights, zoomed))} is under a match${outside}`;
  }

  /**
   * @param {import("./link.js").Choices} choices
   * @param {boolean[] | null} matches
   */
  drawFlame({ zoom, inverted, lines }, matches) {
    const { profile, column } = this;
    return this.flame.draw({ profile, column, zoom, isInverted: inverted, isByLine: lines, matches });
  }

  /**
   * Draws what depends on the window's width.
   * @param {import("./link.js").Choices} choices
   */
  fit(choices) {
    this.drawFlame(choices, this.profile.search(choices.search));
    drawCharts(this.profile.data);
  }
}

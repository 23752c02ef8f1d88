// Holds what the reader has chosen, and keeps the parts of the page in step with it.
import { sizeLifetimeChart, timelineChart } from "./charts.js";
import { byId, html, inputById, plainButton } from "./dom.js";
import { Flame } from "./flame.js";
import { Profile, sum, unitOf, weightsOf } from "./profile.js";
import { ContextTable, changeText, frameParts } from "./table.js";
import { percent } from "./wording.js";

const LEAKS_SHOWN = 5;

/** @param {string} id */
function readData(id) {
  return JSON.parse(byId(id).textContent || "");
}

class ProfileView {
  /** @param {number} index */
  constructor(index) {
    this.profile = new Profile(readData(`profile-${index}`));
    const { title, facts, columns, opening_column: opening } = this.profile.data;
    this.column = columns.find(({ name }) => name === opening) || columns[0];
    /** @type {number[]} */
    this.zoom = [];
    this.flame = new Flame((zoom) => this.zoomTo(zoom));
    this.table = new ContextTable(this.profile);

    document.title = `${title} - memprofd`;
    byId("title").textContent = title;
    const factItems = facts.map(({ text, warns }) => html("li", { class: warns ? "warning" : "" }, text));
    byId("facts").replaceChildren(...factItems);
    byId("measures").replaceChildren(...columns.map((column) => this.measureTile(column)));
    byId("charts").hidden = this.profile.isDiff;
    this.listLeaks("suspects");
    this.listLeaks("candidates");
    byId("next-step").textContent = this.profile.data.next_step;
    this.measureBy(this.column);
    this.drawCharts();
  }

  /** @param {import("./profile.js").Column} column */
  measureTile(column) {
    const radio = html("input", { type: "radio", name: "measure", value: column.name });
    radio.checked = column === this.column;
    radio.disabled = column.why_unavailable !== null;
    radio.onchange = () => this.measureBy(column);
    if (column.why_unavailable) {
      return html("label", { title: column.why_unavailable }, radio, column.heading, html("b", {}, "not measured"));
    }

    const { contexts } = this.profile;
    const total = sum(column.values, contexts);
    const old = column.old_values && sum(column.old_values, contexts);
    const amount = old === null ? unitOf(column)(total) : changeText(total - old, column);
    const heading = column.heading + (column.noun.includes("estimated") ? ", estimated" : "");
    return html("label", { title: column.noun }, radio, heading, html("b", {}, amount));
  }

  /** @param {"suspects" | "candidates"} kind */
  listLeaks(kind) {
    const leaks = this.profile.data[kind];
    byId(`${kind}-section`).hidden = leaks.length === 0;
    const items = leaks.slice(0, LEAKS_SHOWN).map(([context, rate]) => {
      const reveal = () => {
        inputById("search").value = "";
        this.zoomTo([]);
        this.table.reveal(context);
      };
      const { shortName, position } = this.profile.site(context);
      const site = plainButton(reveal, ...frameParts(shortName, position));
      return html("li", {}, html("span", { class: "warning" }, rate), ": ", site);
    });
    byId(kind).replaceChildren(...items);
  }

  /** @param {import("./profile.js").Column} column */
  measureBy(column) {
    this.column = column;
    byId("flame-legend").textContent = this.profile.isDiff
      ? `${column.noun}: red grew, blue shrank; as wide as the larger side`
      : column.noun;
    this.table.measureBy(column);
    this.draw();
  }

  /** @param {number[]} zoom */
  zoomTo(zoom) {
    this.zoom = zoom;
    this.draw();
  }

  draw() {
    const { profile, column } = this;
    const matches = this.matches();
    const zoomed = this.drawFlame(matches);
    const found = zoomed.filter((context) => !matches || profile.stacks[context].some((frame) => matches[frame]));
    const weights = weightsOf(column);
    const share = percent(sum(weights, found), sum(weights, zoomed));
    byId("matched").textContent = matches ? `${share} is under a match` : "";
    inputById("reset").disabled = this.zoom.length === 0;
    this.table.show(found);
  }

  matches() {
    const text = inputById("search").value.trim();
    return text ? this.profile.search(text) : null;
  }

  /** @param {boolean[] | null} matches */
  drawFlame(matches) {
    const { profile, column, zoom } = this;
    const [isInverted, isByLine] = ["inverted", "by-line"].map((id) => inputById(id).checked);
    return this.flame.draw({ profile, column, zoom, isInverted, isByLine, matches });
  }

  drawCharts() {
    const { timeline, size_lifetimes: cells, chart_notes: notes } = this.profile.data;
    const note = () => html("p", { class: "warning" }, notes.join(" "));
    byId("timeline").replaceChildren(timelineChart(timeline, byId("timeline").clientWidth), note());
    byId("size-lifetimes").replaceChildren(sizeLifetimeChart(cells, byId("size-lifetimes").clientWidth), note());
  }
}

function followTheme() {
  const dark = matchMedia("(prefers-color-scheme: dark)");
  const { classList } = document.documentElement;
  classList.toggle("dark", dark.matches);
  dark.onchange = () => classList.toggle("dark", dark.matches);
  byId("theme").onclick = () => classList.toggle("dark");
}

function start() {
  followTheme();
  let view = new ProfileView(0);

  /** @type {string[]} */
  const titles = readData("titles");
  const process = inputById("process");
  titles.forEach((title, index) => process.append(html("option", { value: index }, title)));
  process.hidden = titles.length === 1;
  process.onchange = () => (view = new ProfileView(Number(process.value)));

  byId("search").oninput = () => view.draw();
  byId("inverted").onchange = byId("by-line").onchange = () => view.zoomTo([]);
  byId("reset").onclick = () => {
    view.zoomTo([]);
    byId("flame").focus();
  };
  window.onresize = () => {
    view.drawFlame(view.matches());
    view.drawCharts();
  };
  document.onkeydown = (event) => {
    if (event.key === "/" && event.target !== byId("search")) {
      event.preventDefault();
      byId("search").focus();
    }
  };
}

start();

// Holds what the reader has chosen, and keeps the controls, the view and the URL in step with it.
import { drawCharts } from "./charts.js";
import { byId, html, inputById } from "./dom.js";
import { Timeline } from "./history.js";
import { readLink, writeLink } from "./link.js";
import { ProfileView } from "./view.js";

/** @type {("inverted" | "lines" | "python")[]} */
const CHECKBOXES = ["inverted", "lines", "python"];

/** @param {string} id */
function readData(id) {
  return JSON.parse(byId(id).textContent || "");
}

class Report {
  constructor() {
    /** @type {{id: string, title: string}[]} */
    this.processes = readData("processes");
    /** @type {ProfileView | null} */
    this.view = null;
    /** @type {{data: import("./profile.js").Data, timeline: Timeline | null} | null} */
    this.process = null;
    this.index = -1;
    this.choices = readLink();
    /** Whether the latest entry in the history was made by typing a search or moving a slider. */
    this.isTyping = false;
  }

  followLink() {
    const misses = this.show(readLink());
    byId("link-notice").textContent = misses.join(" ");
    this.isTyping = false;
  }

  /**
   * @param {Partial<import("./link.js").Choices>} changes
   * @param {boolean} isTyping The letters of one search share an entry in the history.
   */
  choose(changes, isTyping = false) {
    this.show({ ...this.choices, ...changes });
    byId("link-notice").textContent = "";
    writeLink(this.choices, isTyping && this.isTyping);
    this.isTyping = isTyping;
  }

  /**
   * Returns a sentence for each choice that the report cannot meet.
   * @param {import("./link.js").Choices} wanted
   */
  show(wanted) {
    const { index, miss } = this.findProcess(wanted.process);
    const isOther = index !== this.index;
    if (isOther || !this.process) this.process = this.open(index);
    const { data, timeline } = this.process;
    const untimed = wanted.from || wanted.to ? "This profile has no timeline for the link's range." : "";
    const { range, miss: rangeMiss } = timeline ? timeline.find(wanted) : { range: null, miss: untimed };
    const isNew = isOther || (timeline && String(range) !== String(timeline.range));
    if (isNew || !this.view) {
      this.view = new ProfileView(timeline && range ? timeline.diff(range) : data, (it) => this.choose(it));
    }
    const { shown, misses } = this.view.show(wanted);
    if (isNew) drawCharts(this.view.profile.data);
    if (timeline) timeline.show(range);
    if (timeline && isOther) timeline.draw();
    this.index = index;
    const times = timeline ? timeline.linkTo(range) : { from: "", to: "" };
    this.choices = { ...shown, ...times, process: this.processes[index].id };

    inputById("process").value = this.choices.process;
    // Setting the value would move the caret.
    if (inputById("search").value !== shown.search) inputById("search").value = shown.search;
    CHECKBOXES.forEach((name) => (inputById(name).checked = shown[name]));
    return [miss, rangeMiss, ...misses].filter(Boolean);
  }

  /** @param {number} index */
  open(index) {
    /** @type {import("./profile.js").Data} */
    const data = readData(`profile-${index}`);
    byId("history-section").hidden = !data.history;
    const timeline = data.history && new Timeline(data.history, (range, isSliding) => this.choose(range, isSliding));
    return { data, timeline };
  }

  /** Draws what depends on the window's width. */
  fit() {
    if (this.view) this.view.fit(this.choices);
    if (this.process && this.process.timeline) this.process.timeline.draw();
  }

  /**
   * A process that was restarted has another id, which begins with the same name.
   * @param {string} wanted
   */
  findProcess(wanted) {
    const index = wanted ? this.processes.findIndex(({ id }) => id === wanted) : 0;
    if (index >= 0) return { index, miss: "" };
    /** @param {string} id */
    const nameOf = (id) => id.replace(/(-\d+){3}(\.\d+)?$/, "");
    const namesake = this.processes.findIndex(({ id }) => nameOf(id) === nameOf(wanted));
    const instead = namesake < 0 ? "its first" : "another of that name";
    const miss = `This report lacks the link's process, ${wanted}, so it shows ${instead}.`;
    return { index: Math.max(namesake, 0), miss };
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
  const report = new Report();
  const [process, search] = [inputById("process"), inputById("search")];
  report.processes.forEach(({ id, title }) => process.append(html("option", { value: id }, title)));
  process.hidden = report.processes.length === 1;
  report.followLink();
  window.onhashchange = () => report.followLink();

  process.onchange = () => {
    report.choose({ process: process.value, from: "", to: "", measure: "", zoom: [], sort: "" });
  };
  search.oninput = () => report.choose({ search: search.value }, true);
  for (const input of [search, byId("history-from"), byId("history-to")]) {
    input.onblur = () => (report.isTyping = false);
  }
  for (const name of CHECKBOXES) {
    byId(name).onchange = () => report.choose({ [name]: inputById(name).checked, zoom: [] });
  }
  byId("reset").onclick = () => {
    report.choose({ zoom: [] });
    byId("flame").focus();
  };
  window.onresize = () => report.fit();
  document.onkeydown = (event) => {
    if (event.key === "/" && event.target !== search) {
      event.preventDefault();
      search.focus();
    }
  };
}

start();

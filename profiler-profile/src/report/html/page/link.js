// The reader's choices, and their form in the URL's fragment. They hold names and never indices,
// so that a link also fits a later profile of the same program.

/**
 * @typedef {object} Choices An empty string stands for the default.
 * @property {string} process
 * @property {string} from The times of the timeline's range, in RFC 3339.
 * @property {string} to
 * @property {string} measure
 * @property {string[]} zoom The `digest` of each box from the root to the one that fills the width.
 * @property {string} search
 * @property {string} sort The heading of the table's sorted column.
 * @property {boolean} ascending
 * @property {boolean} inverted
 * @property {boolean} lines
 * @property {boolean} python Whether native frames are hidden.
 */

/** @returns {Choices} */
export function readLink() {
  const link = new URLSearchParams(location.hash.slice(1));
  /** @param {string} name */
  const text = (name) => link.get(name) || "";
  return {
    process: text("process"),
    from: text("from"),
    to: text("to"),
    measure: text("measure"),
    search: text("search"),
    sort: text("sort"),
    ascending: text("ascending") === "1",
    inverted: text("inverted") === "1",
    lines: text("lines") === "1",
    python: text("python") === "1",
    zoom: text("zoom").split("-").filter(Boolean),
  };
}

/**
 * @param {Choices} choices
 * @param {boolean} replaces Whether it takes the place of the latest entry in the history.
 */
export function writeLink(choices, replaces) {
  const link = new URLSearchParams();
  for (const [name, value] of Object.entries({ ...choices, zoom: choices.zoom.join("-") })) {
    if (value) link.set(name, value === true ? "1" : value);
  }
  if (location.hash !== `#${link}`) history[replaces ? "replaceState" : "pushState"](null, "", `#${link}`);
}

/**
 * Stands for a name in a link, since the names of one C++ stack can fill many kilobytes.
 * It is 32-bit FNV-1a, and changing it would break the links that people have kept.
 * @param {string} name
 */
export function digest(name) {
  let hash = 0x811c9dc5;
  for (let at = 0; at < name.length; at++) hash = Math.imul(hash ^ name.charCodeAt(at), 0x01000193);
  return (hash >>> 0).toString(36);
}

// Numbers in the units of the text report.

const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

/** @type {[number, string][]} */
const TIME_UNITS = [[3600e6, "h"], [60e6, "min"], [1e6, "s"], [1e3, "ms"]];

/** @param {number} count */
export function bytes(count) {
  let power = 0;
  while (count >= 1024 ** (power + 1) && power + 1 < BYTE_UNITS.length) power++;
  return `${(count / 1024 ** power).toFixed(power ? 1 : 0)} ${BYTE_UNITS[power]}`;
}

/** @param {number} count */
export function number(count) {
  return count.toLocaleString("en-US");
}

/**
 * @param {number} count
 * @param {string} noun
 */
export function counted(count, noun) {
  return `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/** @param {number} microseconds */
export function duration(microseconds) {
  const unit = TIME_UNITS.find(([size]) => microseconds >= size);
  return unit ? `${(microseconds / unit[0]).toFixed(1)} ${unit[1]}` : `${microseconds.toFixed(0)} µs`;
}

/**
 * @param {number} part
 * @param {number} whole
 */
export function percent(part, whole) {
  const share = (100 * part) / Math.max(whole, 1);
  return share < 0.05 && part > 0 ? "<0.1%" : `${share.toFixed(1)}%`;
}

/**
 * @param {number} change
 * @param {(amount: number) => string} unit
 */
export function signed(change, unit) {
  return ["-", "", "+"][Math.sign(change) + 1] + unit(Math.abs(change));
}

/**
 * In the reader's time zone.
 * @param {number} milliseconds Since the Unix epoch.
 */
export function clockTime(milliseconds, hasSeconds = false, hasDay = true) {
  const time = new Date(milliseconds);
  const day = time.toLocaleDateString("en-US", { month: "short", day: "numeric" });
  return `${hasDay ? `${day} ` : ""}${time.toTimeString().slice(0, hasSeconds ? 8 : 5)}`;
}

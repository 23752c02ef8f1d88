// How one context is shown: its site, its class, and when it is opened its notes and its stack.
import { html } from "./dom.js";
import { heatStrip } from "./strip.js";
import { counted } from "./wording.js";

const CALLERS_SHOWN = 4;

/**
 * @param {import("./profile.js").Frame} frame
 * @param {boolean} isWhole Whether to give all of its name and its path.
 */
export function frameParts(frame, isWhole) {
  const name = html("span", { class: frame.isPython ? "name python" : "name" }, isWhole ? frame.name : frame.shortName);
  return [name, " ", html("span", { class: "position" }, isWhole ? frame.position : frame.shortPosition)];
}

/**
 * The nearest callers of the site, and the number of all, since the line may also be clipped.
 * @param {import("./profile.js").Profile} profile
 * @param {number} context
 */
export function callersLine(profile, context) {
  const callers = profile.stacks[context].slice(0, profile.siteDepths[context]).reverse();
  const chain = callers.slice(0, CALLERS_SHOWN).map((frame) => `← ${profile.frames[frame].shortName}`);
  if (callers.length > chain.length) chain.push("← …");
  const count = html("span", { class: "count" }, callers.length > 1 ? ` (${counted(callers.length, "caller")})` : "");
  return html("div", { class: "callers" }, html("span", {}, chain.join(" ")), count);
}

/**
 * @param {import("./profile.js").Profile} profile
 * @param {number} context
 */
export function classCell(profile, context) {
  const verdict = profile.verdict(context);
  const reason = html("div", { class: "reason", title: verdict.reason }, verdict.reason);
  const strips = profile.stripsOf(context).map((strip) => heatStrip(strip, 1));
  return html("td", { class: "class" }, html("span", { class: "verdict" }, verdict.name), reason, ...strips);
}

/**
 * @param {import("./profile.js").Profile} profile
 * @param {number} context
 * @param {number} columns
 */
export function detailRow(profile, context, columns) {
  const notes = profile.data.notes[context].map((text) => html("p", {}, profile.data.texts[text]));
  const strips = profile.stripsOf(context).flatMap((strip) => [html("p", {}, strip.summary), heatStrip(strip, 4)]);
  const stack = html("ol", {}, ...stackItems(profile, context));
  return html("tr", { class: "detail" }, html("td", { colspan: columns }, ...notes, ...strips, stack));
}

/**
 * Leaf first. Each run of hidden frames becomes one line that counts them.
 * @param {import("./profile.js").Profile} profile
 * @param {number} context
 */
function stackItems(profile, context) {
  const stack = profile.wholeStacks[context];
  const { kept, site } = profile.keptDepths(context);
  const items = [];
  let hidden = 0;
  for (let depth = stack.length - 1; depth >= -1; depth--) {
    if (depth >= 0 && !kept.includes(depth)) {
      hidden++;
      continue;
    }
    if (hidden) items.push(html("li", { class: "folded muted" }, `${counted(hidden, "native frame")} hidden`));
    hidden = 0;
    if (depth < 0) break;
    const frame = profile.frames[stack[depth]];
    const isSite = depth === site && !frame.isMarker;
    const look = isSite ? "is-site" : frame.isStandard || depth > site ? "muted" : "";
    const item = html("li", { class: look, value: stack.length - depth }, ...frameParts(frame, true));
    const tags = [frame.isInline && "inlined", isSite && "site"];
    tags.forEach((tag) => tag && item.append(" ", html("span", { class: `tag ${tag}-tag` }, tag)));
    items.push(item);
  }
  return items;
}

// The lists of leak suspects and leak candidates.
import { frameParts } from "./context.js";
import { byId, html, plainButton } from "./dom.js";
import { number } from "./wording.js";

const LEAKS_SHOWN = 5;

/**
 * @param {import("./profile.js").Profile} profile
 * @param {"suspects" | "candidates"} kind
 * @param {(context: number) => void} reveal
 */
export function listLeaks(profile, kind, reveal) {
  const leaks = profile.data[kind];
  /** @param {[number, string]} leak */
  const item = ([context, rate]) => {
    const site = plainButton(() => reveal(context), ...frameParts(profile.site(context), false));
    return html("li", {}, html("span", { class: "warning" }, rate), ": ", site);
  };
  const [list, more] = [byId(kind), byId(`more-${kind}`)];
  byId(`${kind}-section`).hidden = leaks.length === 0;
  list.replaceChildren(...leaks.slice(0, LEAKS_SHOWN).map(item));
  more.hidden = leaks.length <= LEAKS_SHOWN;
  more.textContent = `Show all ${number(leaks.length)}`;
  more.onclick = () => {
    leaks.slice(LEAKS_SHOWN).forEach((leak) => list.append(item(leak)));
    list.querySelectorAll("button")[LEAKS_SHOWN].focus();
    more.hidden = true;
  };
}

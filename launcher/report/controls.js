// The boxes, buttons and filter that choose what is drawn.

const NUMBER = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/;

/** A number matches a setting of that value, KEY=VALUE a setting by its name too, and a text a part of any word. */
function matches({ label, settings, state, diverged }, term) {
  const fits = (text, wanted) => (NUMBER.test(wanted) ? Number(text) === Number(wanted) : text.includes(wanted));
  const own = Object.entries(settings).map((pair) => pair.map((text) => text.toLowerCase()));
  const [, key, value] = term.match(/^([^=]+)=(.*)$/) ?? [];
  const named = own.filter(([name]) => key && name.includes(key));
  if (named.length) return named.some(([, text]) => fits(text, value));
  const words = [label.toLowerCase(), state, diverged === null ? state : "diverged", ...own.map(([, text]) => text)];
  const numbersInName = label.match(/\d+(\.\d+)?(e[+-]?\d+)?/g) ?? [];
  return [...words, ...numbersInName].some((text) => fits(text, term));
}

function showOnly(isWanted) {
  boxes.forEach((box, run) => (box.checked = isWanted(run)));
  drawAll();
}

boxes.forEach((box, run) => {
  box.onchange = drawAll;
  box.closest("tr").onpointerenter = () => choose(document.body, box.checked ? run : null);
  box.closest("tr").onpointerleave = () => choose(document.body, null);
});
for (const button of document.querySelectorAll("button[data-first]")) {
  button.onclick = () => showOnly((run) => run < Number(button.dataset.first));
}
document.getElementById("filter")?.addEventListener("input", ({ target }) => {
  const terms = target.value.toLowerCase().match(/\S+/g) ?? [];
  showOnly((run) => terms.every((term) => matches(runs[run], term)));
});
for (const box of [logarithmic, fitsAll]) box?.addEventListener("change", drawAll);
addEventListener("pointerdown", hideValues, { capture: true });
addEventListener("scroll", hideValues);
addEventListener("resize", drawAll);
addEventListener("pageshow", drawAll); // by then a reload has restored the boxes

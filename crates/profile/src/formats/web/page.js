// Puts the page together, and keeps its parts on one profile and one range.

/* global Flame, Ranking, Timeline, drawWaits, element, load, makeSortable, rankFunctions, rankProcesses, select */

/**
 * @param {Data} data
 * @param {Element} into
 */
function showProfiles(data, into) {
  const flame = new Flame(data);
  const functions = new Ranking("Functions", ["Function", "Own", "Total"]);
  const processes = new Ranking("Processes", ["Process", "Total", "In GC"]);
  const tabs = data.profiles.map((profile) => element("button", {}, profile.title[0].toUpperCase() + profile.title.slice(1)));
  let chosen = 0;
  const update = () => {
    const profile = data.profiles[chosen];
    if (!profile) return;
    tabs.forEach((tab, index) => tab.setAttribute("aria-pressed", String(index === chosen)));
    const stacks = select(data, profile, timeline.range);
    flame.show(stacks, profile.unit);
    const own = stacks.filter((stack) => !stack.isBase);
    functions.show(rankFunctions(data, own), flame.root.weights[0], profile.unit);
    processes.show(rankProcesses(data, own), flame.root.weights[0], profile.unit);
  };
  const timeline = new Timeline(data, update);
  // What has changed was judged over both whole recordings.
  if (!data.base && data.profiles.length + data.series.length > 0) into.append(timeline.section);
  if (data.profiles.length === 0) return;

  const heading = element("div", { class: "controls" }, element("h2", {}, "Flame graph"), ...tabs);
  into.append(element("section", {}, heading, ...flame.parts), element("div", { class: "pair" }, functions.section, processes.section));
  tabs.forEach((tab, index) =>
    tab.addEventListener("click", () => {
      chosen = index;
      update();
    }),
  );
  document.addEventListener("keydown", (event) => {
    if (event.key === "/" && event.target !== flame.search) {
      event.preventDefault();
      flame.search.focus();
    }
  });
  update();
}

const drawn = /** @type {Element} */ (document.getElementById("drawn"));
load()
  .then((data) => {
    if (data.waits.length > 0) drawn.append(drawWaits(data.waits));
    showProfiles(data, drawn);
    document.querySelectorAll("table").forEach(makeSortable);
    document.body.dataset.ready = "";
  })
  .catch((error) => drawn.append(element("p", {}, `The graphs cannot be drawn: ${error}`)));

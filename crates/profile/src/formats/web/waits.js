// The graph of who waits on whom. Callers stand to the left of their callees.

/* global drawing, element, fit */
/* exported drawWaits */

const BOX = { width: 250, height: 26, across: 330, down: 40 };

/**
 * The column of each process: the length of the longest chain that leads to it. A call that closes a ring adds nothing.
 * @param {Wait[]} waits
 * @returns {Map<string, number>}
 */
function columnsOf(waits) {
  /** @type {Map<string, number>} */
  const columns = new Map();
  const open = new Set();
  /** @type {(name: string) => number} */
  const visit = (name) => {
    if (open.has(name)) return -1;
    if (!columns.has(name)) {
      open.add(name);
      columns.set(name, Math.max(0, ...waits.filter((wait) => wait.callee === name).map((wait) => visit(wait.caller) + 1)));
      open.delete(name);
    }
    return columns.get(name) ?? 0;
  };
  waits.forEach((wait) => [wait.callee, wait.caller].forEach(visit));
  return columns;
}

/**
 * @param {Wait[]} waits The largest first.
 * @returns {HTMLElement}
 */
function drawWaits(waits) {
  /** @type {number[]} */
  const heights = [];
  const places = new Map(
    [...columnsOf(waits)].map(([name, column]) => {
      heights[column] = (heights[column] ?? 0) + 1;
      return [name, { x: 10 + column * BOX.across, y: heights[column] * BOX.down - 10 }];
    }),
  );
  const edges = waits.flatMap(({ caller, callee, count }) => {
    const [from, to] = [caller, callee].map((name) => places.get(name) ?? { x: 0, y: 0 });
    const isForward = to.x > from.x;
    const [x1, y1] = isForward ? [from.x + BOX.width, from.y + BOX.height / 2] : [from.x + BOX.width / 2 + 30, from.y];
    const [x2, y2] = isForward ? [to.x - 8, to.y + BOX.height / 2] : [to.x + BOX.width / 2 - 30, to.y - 8];
    const bend = isForward ? `${x1 + 40},${y1} ${x2 - 40},${y2}` : `${x1},${y1 - 30} ${x2},${y2 - 24}`;
    const width = 1 + (4 * count) / waits[0].count;
    const figure = count.toLocaleString("en", count < 10 ? { maximumSignificantDigits: 2 } : { maximumFractionDigits: 0 });
    const line = { d: `M${x1},${y1}C${bend} ${x2},${y2}`, "stroke-width": width, "marker-end": "url(#arrow)", class: isForward ? "" : "ring" };
    const middle = { x: (x1 + x2) / 2, y: isForward ? (y1 + y2) / 2 - 5 : Math.min(y1, y2) - 4, "text-anchor": "middle" };
    return [drawing("path", line, drawing("title", {}, `${figure} × ${caller} on ${callee}`)), drawing("text", middle, figure)];
  });
  const boxes = [...places].map(([name, { x, y }]) => {
    const text = drawing("text", { x: x + 6, y: y + 17 }, fit([name, name.slice(name.indexOf(".") + 1)], BOX.width - 8));
    return drawing("g", {}, drawing("title", {}, name), drawing("rect", { x, y, width: BOX.width, height: BOX.height, rx: 4 }), text);
  });
  const tip = { id: "arrow", markerUnits: "userSpaceOnUse", markerWidth: 10, markerHeight: 12, refX: 1, refY: 6, orient: "auto" };
  const size = { width: heights.length * BOX.across - 50, height: Math.max(...heights.filter(Boolean)) * BOX.down + 30 };
  const arrow = drawing("marker", tip, drawing("polygon", { points: "0,0 9,6 0,12" }));
  const picture = drawing("svg", { id: "waits", role: "img", "aria-label": "Who waits on whom", ...size }, arrow, ...edges, ...boxes);
  const help = element("p", { class: "help" }, "Each arrow says how many processes were in that call, on average over the whole time.");
  return element("section", {}, element("h2", {}, "Who waits on whom"), element("div", { class: "scroll" }, picture), help);
}

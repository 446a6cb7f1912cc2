// Sorts any table by a column, and makes the tables of functions and of processes.

/* global amount, element, share */
/* exported makeSortable, Ranking, rankFunctions, rankProcesses */

/** A ranking shows this many rows: the largest by each of its figures. */
const RANKED_ROWS = 100;

/**
 * Sorts the rows by the column whose heading says so.
 * @param {HTMLTableElement} table
 */
function sortRows(table) {
  const heading = /** @type {HTMLTableCellElement | null} */ (table.querySelector("th[aria-sort]"));
  if (!heading) return;
  const sign = heading.getAttribute("aria-sort") === "ascending" ? 1 : -1;
  const rows = [...table.tBodies[0].rows].sort((...pair) => {
    const [one, other] = pair.map((row) => row.cells[heading.cellIndex]);
    if (heading.cellIndex === 0) return sign * (one.textContent ?? "").localeCompare(other.textContent ?? "");
    return sign * (Number(one.dataset.number) - Number(other.dataset.number));
  });
  table.tBodies[0].append(...rows);
}

/**
 * Names go from A to Z at first, and figures from the largest.
 * @param {HTMLTableElement} table
 */
function makeSortable(table) {
  const headings = [...table.querySelectorAll("th")];
  for (const heading of headings) {
    heading.addEventListener("click", () => {
      const [first, second] = heading.cellIndex === 0 ? ["ascending", "descending"] : ["descending", "ascending"];
      const order = heading.getAttribute("aria-sort") === first ? second : first;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", order);
      sortRows(table);
    });
  }
}

/** A table of names, each with two weights. */
class Ranking {
  body = element("tbody");

  /**
   * @param {string} title
   * @param {string[]} columns
   */
  constructor(title, columns) {
    const headings = columns.map((column) => element("th", {}, element("button", {}, column)));
    headings[1].setAttribute("aria-sort", "descending");
    this.table = element("table", { "aria-label": title }, element("thead", {}, element("tr", {}, ...headings)), this.body);
    this.section = element("section", {}, element("h2", {}, title), element("div", { class: "scroll" }, this.table));
  }

  /**
   * @param {Map<string, number[]>} weights
   * @param {number} whole
   * @param {string} unit
   */
  show(weights, whole, unit) {
    const largest = [0, 1].flatMap((column) => [...weights].sort((one, other) => other[1][column] - one[1][column]).slice(0, RANKED_ROWS));
    const cell = (/** @type {number} */ weight) =>
      element("td", { "data-number": String(weight), title: amount(weight, unit) }, share(weight, whole));
    const rows = [...new Map(largest)].map(([name, pair]) => element("tr", {}, element("td", {}, name), ...pair.map(cell)));
    this.body.replaceChildren(...rows);
    sortRows(this.table);
  }
}

/**
 * Each function's own weight, with the C code that it ran, and its total.
 * @param {Data} data
 * @param {Stack[]} stacks
 * @returns {Map<string, number[]>}
 */
function rankFunctions(data, stacks) {
  /** @type {Map<string, number[]>} */
  const sums = new Map();
  // With `--lines`, several looks share one sum. Its third number is the last stack that was added to the total.
  const sumOf = data.looks.map(({ name, role }) => (role === "function" ? sums.set(name, sums.get(name) ?? [0, 0, -1]).get(name) : undefined));
  stacks.forEach(({ path, weight }, index) => {
    let leaf;
    for (const look of path) {
      const sum = sumOf[look];
      if (sum && sum[2] !== index) [sum[1], sum[2]] = [sum[1] + weight, index];
      leaf = sum ?? leaf;
    }
    if (leaf) leaf[0] += weight;
  });
  return new Map([...sums].filter(([, sum]) => sum[1] > 0).map(([name, sum]) => [name, sum.slice(0, 2)]));
}

/**
 * Each process's weight, and the part of that in collections.
 * @param {Data} data
 * @param {Stack[]} stacks
 * @returns {Map<string, number[]>}
 */
function rankProcesses(data, stacks) {
  const collection = data.looks.findIndex((look) => look.name === "[gc]" && look.role === "marker");
  /** @type {Map<string, number[]>} */
  const sums = new Map();
  for (const { path, process, weight } of stacks.filter((stack) => stack.process !== 0)) {
    const [total, collecting] = sums.get(data.processes[process]) ?? [0, 0];
    sums.set(data.processes[process], [total + weight, collecting + (path.includes(collection) ? weight : 0)]);
  }
  return sums;
}

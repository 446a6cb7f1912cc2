// Unpacks the page's data, which `html/data.rs` has written, and selects from it.

/* exported load, select, amount, share, element */

/**
 * @typedef {[number, number, number]} Colour
 * @typedef {object} Look How one frame is drawn.
 * @property {string} name
 * @property {string[]} spellings
 * @property {Colour} colour
 * @property {string | null} package
 * @property {"function" | "call" | "marker" | "native"} role
 * @property {number} direction 1 if it has certainly risen since the base, and -1 if it has fallen.
 *
 * @typedef {object} Entries The sums of one profile, as columns.
 * @property {string} title
 * @property {string} unit
 * @property {number} seconds
 * @property {number[]} nodes
 * @property {number[]} processes
 * @property {number[]} steps
 * @property {number[]} counts
 * @property {number[]} weights
 *
 * @typedef {{caller: string, callee: string, count: number}} Wait
 *
 * @typedef {object} Data
 * @property {number} step The length of a step of the timeline, in seconds.
 * @property {number} steps
 * @property {number} seconds
 * @property {number} start_unix_ms
 * @property {Look[]} looks
 * @property {[Colour, string][]} legend
 * @property {number[]} parents
 * @property {number[]} frames
 * @property {string[]} processes
 * @property {Entries[]} profiles
 * @property {Entries | null} base
 * @property {[string, [number, number][]][]} series
 * @property {Wait[]} waits
 *
 * @typedef {object} Stack The selected samples of one stack in one process.
 * @property {number[]} path Its looks, root first.
 * @property {number} process
 * @property {number} count
 * @property {number} weight
 * @property {boolean} isBase Whether it is of the older recording. Its weight is then scaled to the newer one's time.
 */

/** @returns {Promise<Data>} */
async function load() {
  const bytes = Uint8Array.from(atob(document.getElementById("data")?.textContent ?? ""), (it) => it.charCodeAt(0));
  /** @type {Data} */
  const data = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  for (const entries of [...data.profiles, ...(data.base ? [data.base] : [])]) {
    for (let index = 1; index < entries.nodes.length; index++) entries.nodes[index] += entries.nodes[index - 1];
  }
  return data;
}

/**
 * The stacks of the steps from `first` up to `end`, with all of the base.
 * @param {Data} data
 * @param {Entries} profile
 * @param {[number, number]} range
 * @returns {Stack[]}
 */
function select(data, profile, [first, end]) {
  /** @type {Stack[]} */
  const stacks = [];
  for (const entries of [profile, ...(data.base ? [data.base] : [])]) {
    const isBase = entries !== profile;
    const scale = isBase ? profile.seconds / entries.seconds : 1;
    // The entries are sorted by node, and then by process.
    let lastNode = -1;
    entries.nodes.forEach((node, index) => {
      if (!isBase && (entries.steps[index] < first || entries.steps[index] >= end)) return;
      const [last, process] = [stacks[stacks.length - 1], entries.processes[index]];
      if (node !== lastNode || process !== last.process) {
        stacks.push({ path: node === lastNode ? last.path : pathOf(data, node), process, count: 0, weight: 0, isBase });
        lastNode = node;
      }
      stacks[stacks.length - 1].count += entries.counts[index];
      stacks[stacks.length - 1].weight += entries.weights[index] * scale;
    });
  }
  return stacks;
}

/**
 * @param {Data} data
 * @param {number} leaf
 * @returns {number[]}
 */
function pathOf(data, leaf) {
  const path = [];
  for (let node = leaf; node !== 0; node -= data.parents[node]) path.push(data.frames[node]);
  return path.reverse();
}

/**
 * @param {number} weight
 * @param {string} unit
 * @returns {string}
 */
function amount(weight, unit) {
  /** @type {Record<string, [number, string[]]>} */
  const scales = { µs: [1000, ["µs", "ms", "s"]], bytes: [1024, ["B", "KiB", "MiB", "GiB", "TiB"]] };
  const [factor, names] = scales[unit] ?? [1000, [unit]];
  const power = Math.min(names.length - 1, Math.floor(Math.log(Math.max(1, weight)) / Math.log(factor)));
  return `${(weight / factor ** power).toLocaleString("en", { maximumFractionDigits: power ? 2 : 0 })} ${names[power]}`;
}

/**
 * @param {number} part
 * @param {number} whole
 * @returns {string}
 */
function share(part, whole) {
  return `${((100 * part) / (whole || 1)).toFixed(1)}%`;
}

/**
 * A new element. A string among its children stays text.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string>} attributes
 * @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

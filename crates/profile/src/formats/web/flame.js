// The page's flame graph. A bar's callees are worked out only when they are wide enough to be drawn.

/* global amount, element, fit, pattern, share */
/* exported Flame */

const ROW_PIXELS = 18;
const NARROWEST_PIXELS = 1.5;
/** @type {Record<string, Colour>} */
const COLOURS = { plain: [215, 215, 215], process: [170, 175, 210], more: [250, 95, 80], less: [85, 150, 250] };

/** The stacks that pass through one frame, by one path. */
class Bar {
  /** @type {Stack[]} */
  stacks = [];
  /** Of the profile, and of its base. */
  weights = [0, 0];
  counts = [0, 0];
  /** @type {Bar[] | null} */
  known = null;

  /**
   * @param {Look} look
   * @param {Bar | null} parent
   */
  constructor(look, parent) {
    this.look = look;
    /** @type {Bar | null} */
    this.parent = parent;
    /** @type {number} */
    this.depth = parent ? parent.depth + 1 : 0;
  }

  /** @param {Stack} stack */
  add(stack) {
    this.stacks.push(stack);
    this.weights[Number(stack.isBase)] += stack.weight;
    this.counts[Number(stack.isBase)] += stack.count;
  }

  /**
   * In alphabetical order, or with `byWidth` the widest first.
   * @param {Look[]} looks
   * @param {boolean} byWidth
   * @returns {Bar[]}
   */
  callees(looks, byWidth) {
    if (this.known) return this.known;
    /** @type {Map<number, Bar>} */
    const bars = new Map();
    for (const stack of this.stacks.filter((stack) => stack.path.length > this.depth)) {
      const look = stack.path[this.depth];
      const bar = bars.get(look) ?? new Bar(looks[look], this);
      bars.set(look, bar);
      bar.add(stack);
    }
    /** @type {(one: Bar, other: Bar) => number} */
    const order = (one, other) =>
      byWidth ? other.weights[0] - one.weights[0] : one.look.spellings[0] < other.look.spellings[0] ? -1 : 1;
    return (this.known = [...bars.values()].filter((bar) => bar.weights[0] > 0).sort(order));
  }

  /** Against a base, a bar has a colour if its function has certainly changed, and it clearly went the same way. */
  changeColour() {
    const [now, before] = this.weights;
    const deviation = Math.hypot(...this.weights.map((weight, side) => weight / Math.sqrt(this.counts[side] || 1)));
    if (this.look.direction * (now - before) <= 2 * deviation) return COLOURS.plain;
    const strength = 0.4 + (0.6 * Math.abs(now - before)) / Math.max(now, before);
    return COLOURS[now > before ? "more" : "less"].map((part) => part * strength + 235 * (1 - strength));
  }
}

/**
 * @param {string} name
 * @param {Colour} colour
 * @returns {Look}
 */
function plainLook(name, colour) {
  return { name, spellings: [name], colour, package: null, role: "marker", direction: 0 };
}

class Flame {
  search = element("input", { type: "search", placeholder: "Search ( / )", "aria-label": "Search the flame graph" });
  matched = element("output", { id: "matched" });
  inverted = element("input", { type: "checkbox" });
  byProcess = element("input", { type: "checkbox" });
  withNative = element("input", { type: "checkbox", checked: "" });
  details = element("p", { id: "details", "aria-live": "polite" });
  graph = element("div", { id: "flame", tabindex: "0", role: "application", "aria-label": "Flame graph" });
  /** @type {Stack[]} */
  stacks = [];
  unit = "";
  root = new Bar(plainLook("all", COLOURS.plain), null);
  zoomed = this.root;
  /** The bar that the keys have reached. */
  current = this.root;
  /** @type {Map<EventTarget | null, Bar>} */
  drawn = new Map();

  /** @param {Data} data */
  constructor(data) {
    this.data = data;
    this.looks = [...data.looks, ...data.processes.map((name) => plainLook(name, COLOURS.process))];
    /** @type {[Colour, string][]} */
    const changes = [[COLOURS.more, "more than before"], [COLOURS.less, "less"], [COLOURS.plain, "the same, within sampling error"]];
    this.entries = data.base ? changes : data.legend;
    this.legend = element("p", { class: "legend" });
    const options = { Inverted: this.inverted, "By process": this.byProcess, "Native frames": this.withNative };
    const labels = Object.entries(options).map(([text, box]) => element("label", {}, box, ` ${text}`));
    const help = element("p", { class: "help" }, "Click to zoom. Or move with the arrow keys: Enter zooms, and Escape goes back.");
    const controls = element("div", { class: "controls" }, this.search, this.matched, ...labels);
    this.parts = [controls, this.legend, this.details, element("div", { class: "scroll tall" }, this.graph), help];

    for (const box of Object.values(options)) box.addEventListener("change", () => this.show(this.stacks, this.unit));
    this.search.addEventListener("input", () => this.draw());
    this.graph.addEventListener("click", (event) => this.zoom(this.drawn.get(event.target) ?? this.zoomed));
    this.graph.addEventListener("mousemove", (event) => this.describe(this.drawn.get(event.target) ?? this.current));
    this.graph.addEventListener("keydown", (event) => this.press(event));
    window.addEventListener("resize", () => this.draw());
  }

  /**
   * @param {Stack[]} stacks
   * @param {string} unit
   */
  show(stacks, unit) {
    [this.stacks, this.unit] = [stacks, unit];
    this.root = new Bar(this.root.look, null);
    for (const stack of stacks) {
      let path = this.withNative.checked ? stack.path : stack.path.filter((look) => this.looks[look].role !== "native");
      if (this.inverted.checked) path = [...path].reverse();
      if (this.byProcess.checked && stack.process !== 0) path = [this.data.looks.length + stack.process, ...path];
      this.root.add({ ...stack, path });
    }
    this.zoom(this.root);
  }

  /** @param {Bar} bar */
  zoom(bar) {
    this.zoomed = this.current = bar;
    this.draw();
  }

  draw() {
    const matches = this.looks.map((look) => look.spellings[0]).map(pattern(this.search.value));
    const matched = this.root.stacks.filter((stack) => !stack.isBase && stack.path.some((look) => matches[look]));
    const weight = matched.reduce((sum, stack) => sum + stack.weight, 0);
    this.matched.textContent = this.search.value ? `${share(weight, this.root.weights[0])} match` : "";
    const matching = new Set(this.looks.filter((_, index) => matches[index]));

    const pixels = this.graph.clientWidth;
    const [elements, colours] = [document.createDocumentFragment(), new Set()];
    let rows = 0;
    this.drawn.clear();
    /** @type {(bar: Bar, left: number, width: number) => void} */
    const put = (bar, left, width) => {
      const colour = (this.data.base ? bar.changeColour() : bar.look.colour).join(" ");
      const states = { match: matching.has(bar.look), above: bar.depth < this.zoomed.depth, current: bar === this.current };
      const names = Object.entries(states).flatMap(([name, holds]) => (holds ? [name] : []));
      const made = element("div", { class: names.join(" ") }, fit(bar.look.spellings, width));
      made.style.cssText = `left:${left}px;top:${bar.depth * ROW_PIXELS}px;width:${width}px;--fill:rgb(${colour})`;
      elements.append(made);
      colours.add(colour);
      this.drawn.set(made, bar);
      rows = Math.max(rows, bar.depth + 1);
    };
    for (let bar = this.zoomed.parent; bar; bar = bar.parent) put(bar, 0, pixels);
    const scale = pixels / (this.zoomed.weights[0] || 1);
    for (const pending = [{ bar: this.zoomed, left: 0 }]; pending.length > 0; ) {
      let { bar, left } = /** @type {{bar: Bar, left: number}} */ (pending.pop());
      put(bar, left, bar === this.zoomed ? pixels : bar.weights[0] * scale);
      for (const callee of this.callees(bar)) {
        if (callee.weights[0] * scale >= NARROWEST_PIXELS) pending.push({ bar: callee, left });
        left += callee.weights[0] * scale;
      }
    }
    this.graph.style.height = `${rows * ROW_PIXELS}px`;
    this.graph.replaceChildren(elements);
    const entries = this.entries.filter(([colour]) => this.data.base || colours.has(colour.join(" ")));
    const swatch = (/** @type {Colour} */ colour) => element("i", { style: `background:rgb(${colour.join(" ")})` });
    this.legend.replaceChildren(...entries.map(([colour, text]) => element("span", {}, swatch(colour), text)));
    this.describe(this.current);
  }

  /** @param {Bar} bar */
  callees(bar) {
    return bar.callees(this.looks, this.inverted.checked);
  }

  /** @param {Bar} bar */
  describe(bar) {
    const [now, before] = bar.weights;
    const parts = [`${share(now, this.root.weights[0])}, ${amount(now, this.unit)}`, bar.look.spellings[0]];
    if (this.data.base) parts[0] += `, and ${amount(before, this.unit)} before in as much time`;
    this.details.textContent = [...parts, ...(bar.look.package ? [bar.look.package] : [])].join(" · ");
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    const { current } = this;
    const siblings = current.parent && current.depth > this.zoomed.depth ? this.callees(current.parent) : [];
    /** @type {Record<string, Bar | null | undefined>} */
    const moves = {
      ArrowUp: current.parent,
      ArrowDown: [...this.callees(current)].sort((one, other) => other.weights[0] - one.weights[0])[0],
      ArrowLeft: siblings[siblings.indexOf(current) - 1],
      ArrowRight: siblings[siblings.indexOf(current) + 1],
      Enter: current,
      Escape: this.root,
    };
    if (!(event.key in moves)) return;
    event.preventDefault();
    this.current = moves[event.key] ?? current;
    const isDrawn = [...this.drawn.values()].includes(this.current) && this.current.depth >= this.zoomed.depth;
    if (isDrawn && event.key.startsWith("Arrow")) this.draw();
    else this.zoom(this.current);
    this.graph.querySelector(".current")?.scrollIntoView({ block: "nearest" });
  }
}

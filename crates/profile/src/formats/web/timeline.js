// The timeline: a lane for each profile and each size, on which a range is selected.

/* global amount, element */
/* exported Timeline, drawing */

/**
 * A new element of an SVG.
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {(Node | string)[]} children
 * @returns {SVGElement}
 */
function drawing(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, String(value));
  made.append(...children);
  return made;
}

class Timeline {
  lanes = element("div", { id: "timeline" });
  shade = element("div", { class: "range" });
  fields = ["From", "To"].map((name) => element("input", { type: "number", min: "0", "aria-label": `${name}, in seconds` }));
  clock = element("span", { class: "help" });

  /**
   * @param {Data} data
   * @param {() => void} changed Called when another range has been selected.
   */
  constructor(data, changed) {
    this.data = data;
    /** @type {[number, number]} The first step, and the one after the last. */
    this.range = [0, data.steps];
    this.changed = changed;
    data.profiles.forEach((profile) => this.addProfile(profile));
    for (const [name, points] of data.series) {
      const peak = Math.max(...points.map(([, bytes]) => bytes), 1);
      const corners = points.map(([time, bytes]) => `${time / data.step},${1 - bytes / peak}`);
      this.addLane(`${name}, up to ${amount(peak, "bytes")}`, drawing("polyline", { points: corners.join(" ") }));
    }
    this.lanes.append(this.shade);

    const [from, to] = this.fields;
    const all = element("button", {}, "All");
    const controls = [element("label", {}, "From ", from), element("label", {}, "to ", to, " s"), all, this.clock];
    const heading = element("h2", {}, "Timeline");
    this.section = element("section", {}, heading, this.lanes, element("div", { class: "controls" }, ...controls));
    all.addEventListener("click", () => this.select(0, data.steps));
    for (const field of this.fields) {
      field.step = String(data.step);
      field.addEventListener("change", () => this.select(Number(from.value) / data.step, Number(to.value) / data.step));
    }
    this.lanes.addEventListener("pointerdown", (event) => this.drag(event));
    this.mark();
  }

  /** @param {Entries} profile */
  addProfile(profile) {
    const { steps, step } = this.data;
    // A sample of waiting stands for all the time since its process was last read, so those are averaged over a second.
    const span = profile.title === "wall clock" ? Math.ceil(1 / step) : 1;
    const spans = new Array(Math.ceil(steps / span)).fill(0);
    profile.steps.forEach((at, index) => (spans[Math.floor(at / span)] += profile.weights[index] / span));
    const sums = Array.from({ length: steps }, (_, at) => spans[Math.floor(at / span)]);
    const peak = Math.max(...sums, 1);
    const outline = sums.map((sum, at) => `V${1 - sum / peak}H${at + 1}`).join("");
    const atOnce = (peak / 1e6 / step).toFixed(1);
    const most = profile.unit !== "µs" ? `${amount(peak / step, profile.unit)} a second` : `${atOnce} ${profile.title === "CPU" ? "cores" : "at a time"}`;
    this.addLane(`${profile.title}, up to ${most}`, drawing("path", { d: `M0,1${outline}V1Z` }));
  }

  /**
   * @param {string} title
   * @param {SVGElement} shape In steps across, and from 0 at the top to 1.
   */
  addLane(title, shape) {
    const picture = drawing("svg", { viewBox: `0 -0.05 ${this.data.steps} 1.05`, preserveAspectRatio: "none" }, shape);
    this.lanes.append(element("div", { class: "lane" }, element("span", {}, title), picture));
  }

  /** @param {PointerEvent} press */
  drag(press) {
    const { left, width } = this.lanes.getBoundingClientRect();
    const at = (/** @type {PointerEvent} */ event) => ((event.clientX - left) / width) * this.data.steps;
    this.lanes.setPointerCapture(press.pointerId);
    this.lanes.onpointermove = (event) => this.set(at(press), at(event));
    this.lanes.onpointerup = (event) => {
      this.lanes.onpointermove = this.lanes.onpointerup = null;
      // A click selects all again.
      if (Math.abs(event.clientX - press.clientX) < 3) this.select(0, this.data.steps);
      else this.select(at(press), at(event));
    };
  }

  /**
   * @param {number} one
   * @param {number} other
   */
  select(one, other) {
    this.set(one, other);
    this.changed();
  }

  /**
   * @param {number} one
   * @param {number} other
   */
  set(one, other) {
    const first = Math.max(0, Math.min(Math.round(Math.min(one, other)), this.data.steps - 1));
    this.range = [first, Math.min(this.data.steps, Math.max(Math.round(Math.max(one, other)), first + 1))];
    this.mark();
  }

  mark() {
    const { step, steps, seconds, start_unix_ms } = this.data;
    const [first, end] = this.range;
    this.shade.style.cssText = `left:${(100 * first) / steps}%;width:${(100 * (end - first)) / steps}%`;
    this.shade.hidden = end - first === steps;
    this.fields.forEach((field, side) => (field.value = String(Number((this.range[side] * step).toFixed(1)))));
    const times = this.range.map((at) => new Date(start_unix_ms + 1000 * Math.min(at * step, seconds)).toISOString().slice(11, 19));
    this.clock.textContent = `${times.join(" to ")} UTC. Drag over the timeline to select a range.`;
  }
}

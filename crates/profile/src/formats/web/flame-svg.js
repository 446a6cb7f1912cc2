// Zooming and searching, for the flame graph that is an SVG file.

/* global fit, pattern */

{
  /** @param {string} id */
  const byId = (id) => /** @type {Element} */ (document.getElementById(id));
  /** @type {string[][]} */
  const spellings = JSON.parse(byId("spellings").textContent ?? "[]");
  const [container, details, search] = ["bars", "details", "search"].map(byId);

  // Places and widths are percentages of the whole graph. Each bar comes before its callees.
  const bars = Array.from(container.children, (group) => {
    const [title, rect, text] = group.children;
    const [left, width, top] = ["x", "width", "y"].map((name) => parseFloat(rect.getAttribute(name) ?? "0"));
    return { group, title, rect, text, left, width, top, names: spellings[Number(group.getAttribute("data-name"))] };
  });
  /** The error of a place, from rounding. */
  const SLACK = 0.0001;
  let zoomed = bars[0];
  let typed = "";

  const draw = () => {
    const pixels = 0.98 * document.documentElement.getBoundingClientRect().width;
    for (const bar of bars) {
      const [outer, inner] = bar.top < zoomed.top ? [bar, zoomed] : [zoomed, bar];
      const isShown = outer.left - SLACK <= inner.left && inner.left + inner.width <= outer.left + outer.width + SLACK;
      bar.group.classList.toggle("hidden", !isShown);
      bar.group.classList.toggle("above", bar.top < zoomed.top);
      if (!isShown) continue;
      const left = Math.max(0, (100 * (bar.left - zoomed.left)) / zoomed.width);
      const width = Math.min(100, (100 * bar.width) / zoomed.width);
      bar.rect.setAttribute("x", `${left}%`);
      bar.rect.setAttribute("width", `${width}%`);
      bar.text.setAttribute("x", `${left}%`);
      bar.text.textContent = fit(bar.names, (pixels * width) / 100);
    }
  };

  /** @param {string} text */
  const highlight = (text) => {
    typed = text;
    const matches = pattern(typed);
    let [matched, end] = [0, -1];
    for (const bar of bars.slice(1)) {
      // A match below another is a part of that one's width.
      if (bar.group.classList.toggle("match", matches(bar.names[0])) && bar.left > end - SLACK) {
        matched += bar.width;
        end = bar.left + bar.width;
      }
    }
    search.textContent = typed ? `Matched: ${matched.toFixed(1)}%` : "Search";
  };
  const ask = () => highlight(prompt("Search for a name or a regular expression", typed) ?? typed);

  for (const bar of bars) {
    bar.group.addEventListener("mouseover", () => (details.textContent = bar.title.textContent));
    bar.group.addEventListener("click", () => {
      zoomed = bar;
      draw();
    });
  }
  window.addEventListener("keydown", (event) => {
    if (event.key === "f" && (event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      ask();
    } else if (event.key === "Escape") {
      zoomed = bars[0];
      highlight("");
      draw();
    }
  });
  window.addEventListener("resize", draw);
  search.addEventListener("click", ask);
  search.classList.remove("hidden");
  draw();
}
